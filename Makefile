PYTHON ?= python3
OUT ?= runs/$@
SEED ?= 0
DATA ?= ../shared/data/guessing/adult_first5000.csv
BIN := .venv/bin
# What the tests need is installed by uv, in a tenth of pip's time. A module is compiled at its first import.
UV := $(BIN)/uv --quiet
INSTALL := $(UV) pip install --constraint deploy/constraints.txt --python
unexport PYTHONDONTWRITEBYTECODE
# Whole files go to each worker, in the order that tests/conftest.py gives them.
SIDE_BY_SIDE := --numprocesses logical --dist loadfile --no-loadscope-reorder
WITH_WEBARENA := WEBARENA_PYTHON=$(CURDIR)/.venv/webarena/bin/python

.PHONY: demo pretrained keys surface study test test-cluster test-vllm test-install test-extras test-benchmarks test-slow vllm lint alfworld alfworld-wheels minio verifiers webarena

demo: .venv/installed
	$(BIN)/counterturn train demo --out $(OUT)

# SmolLM2-135M-Instruct learns the interview: a warm start in OUT/sft, then RL in OUT/rl. It goes on where it stopped.
pretrained: .venv/installed
	@test -e '$(DATA)' || { echo 'There is no $(DATA). Give the UCI Adult table as DATA=FILE: see docs/benchmarks/interview.md.' >&2; exit 2; }
	test -d '$(OUT)/sft/model' || $(BIN)/counterturn sft interview-sft 'env.data=$(DATA)' seed=$(SEED) --out '$(OUT)/sft'
	$(BIN)/counterturn train interview 'model.path=$(OUT)/sft/model' 'env.data=$(DATA)' seed=$(SEED) --out '$(OUT)/rl'

# Writes docs/reference/keys.md from the code.
keys: .venv/installed-dev
	$(BIN)/python tests/manual/keys.py

# Writes tests/surface.txt, the list of all that is public.
surface: .venv/installed-dev
	$(BIN)/python tests/test_surface.py

# Goes on where it stopped. TABLE=adult.csv adds the runs with a pretrained model.
study: .venv/installed-dev
	$(BIN)/python tests/study/run.py runs/study $(if $(TABLE),--table '$(TABLE)')

# The quick tests. `test-slow` runs all the others.
test: .venv/installed-dev
	$(BIN)/pytest $(SIDE_BY_SIDE) --maxprocesses 4

# Ray clusters of several hosts in network namespaces, and Prometheus. Linux only; needs root, iproute2 and prometheus.
test-cluster: .venv/installed-dev
	$(BIN)/pytest -m cluster

# Real vLLM on a CPU, and a small public model. Linux only; needs libnuma1.
test-vllm: vllm
	$(BIN)/pytest $(SIDE_BY_SIDE) --maxprocesses 2 -m 'vllm or hub'

# A user's own code from a built wheel, and the demo from a git URL. The Ray job needs what test-cluster does.
test-install: .venv/installed-dev
	$(BIN)/pytest -m install

# ALFWorld's real engine and BrowserGym. Needs a C++ compiler, Chromium and root.
test-extras: alfworld webarena
	$(WITH_WEBARENA) $(BIN)/pytest -m extra

# Every script in tests/benchmarks at a toy size. Needs Chromium, sqlite3-doc and two small public models.
test-benchmarks: .venv/installed-dev
	$(BIN)/pytest -m benchmark

# The tests that are marked slow and the five targets above in one go, so that no core idles.
# Many of them wait for a deadline or a restart, so three run at once even on two cores.
test-slow: alfworld minio webarena verifiers vllm
	$(WITH_WEBARENA) $(BIN)/pytest $(SIDE_BY_SIDE) --numprocesses 3 -m 'slow or cluster or install or vllm or hub or extra or benchmark'

vllm: .venv/installed-dev
	tests/vllm_cpu.sh $(BIN)

# ALFWorld's engine. Needs make and a C++ compiler.
alfworld: .venv/installed-alfworld

alfworld-wheels: .venv/wheels/built

# An S3-compatible server, from conda-forge. Needs micromamba.
minio: .venv/minio/bin/minio

# verifiers pins a version of `mcp` that OpenEnv does not take, so it has an interpreter of its own.
verifiers: .venv/verifiers/installed

# BrowserGym pins an older Playwright than `research` needs, so it has an interpreter of its own.
webarena: .venv/webarena/installed

# The five folders install under one name, which the link gives them for tools that do not run the import system.
lint: .venv/installed-dev
	mkdir -p .venv/links && ln -sfn ../.. .venv/links/counterturn
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.venv/links $(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed: make PYTHON=..." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml deploy/constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c deploy/constraints.txt -e .
	touch $@

# torch comes from pip, whose settings may name the build for this machine.
$(BIN)/uv: deploy/constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --no-deps -c deploy/constraints.txt uv torch
	touch $@

.venv/installed-dev: pyproject.toml $(BIN)/uv
	$(INSTALL) .venv -e '.[dev]'
	touch $@

.venv/installed-alfworld: .venv/installed-dev .venv/wheels/built
	$(INSTALL) .venv .venv/wheels/*.whl -e '.[alfworld]'
	touch $@

.venv/minio/bin/minio: | $(BIN)/python
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/minio --override-channels --channel conda-forge minio-server

.venv/verifiers/installed: $(BIN)/uv
	$(UV) venv --clear --python $(BIN)/python .venv/verifiers
	$(INSTALL) .venv/verifiers verifiers
	touch $@

.venv/webarena/installed: $(BIN)/uv
	$(UV) venv --clear --python $(BIN)/python .venv/webarena
	$(UV) pip install --python .venv/webarena browsergym-webarena==0.14.3
	touch $@

# These two have no published wheel, so they compile unless pip's cache has them. An interpreter of their own lets that
# run beside other targets. It is on PATH because the planner's build calls `python`.
# OPTS takes -O3 from Jericho, which TextWorld imports and ALFWorld never runs.
.venv/wheels/built: deploy/constraints.txt deploy/planner.cmake
	$(PYTHON) -m venv --clear .venv/wheels
	PATH="$(CURDIR)/.venv/wheels/bin:$$PATH" CMAKE_TOOLCHAIN_FILE="$(CURDIR)/deploy/planner.cmake" \
		MAKEFLAGS='OPTS=-std=gnu99\ -fPIC' \
		python -m pip wheel --quiet --use-pep517 --no-deps -c deploy/constraints.txt --wheel-dir .venv/wheels \
		fast-downward-textworld jericho
	touch $@
