import atexit
import gc
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from counterturn.actors.rpc.process import collect_rarely
from counterturn.cluster.console import log_to_console

# Tests run side by side, so each process computes on one thread, in Ray as outside it: sums then round alike.
# Ray's actors would otherwise yield to every other process, and starve.
os.environ.update(OMP_NUM_THREADS="1", RAY_OVERRIDE_RESOURCES='{"CPU": 1}', RAY_worker_niceness="0")
# Java's second compiler takes more time than it saves in runs this short.
os.environ["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1"
# A shell's background job ignores Ctrl-C, and so would every run that the tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
collect_rarely()
log_to_console()
gc.set_threshold(20_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

DATA = Path(__file__).parents[2] / "shared" / "data"
LONGEST = (
    "test_vllm_run.py",
    "test_hosts.py",
    "test_benchmarks.py",
    "test_install.py",
    "test_environments.py",
    "test_recovery.py",
    "test_images.py",
    "test_cvt.py",
    "test_step.py",
)
"""They begin first, so that no core waits for them at the end."""
NEEDS_EXTRA = re.compile(r"test_alfworld|test_webarena_browser|\[.*alfworld")
"""Matches the ids of the tests that need ALFWorld's engine or BrowserGym, which `make test` does not install."""
MAY_SKIP = re.compile(r"a GPU|flash-attn|RAYJOB_CRD|TAU2_PYTHON|USERGYM_PYTHON|already run as an ordinary user")
"""Matches the reasons for skipping that `NO_SKIPS` accepts, which name what `.ci/run` cannot provide."""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _without_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _without_skip((yield))


def _without_skip(report):
    """Turns a skip into a failure if `NO_SKIPS` is set, so that a missing package or file cannot hide a test."""
    if os.environ.get("NO_SKIPS") and report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if not MAY_SKIP.search(reason):
            report.outcome, report.longrepr = "failed", f"{reason} (NO_SKIPS is set)"
    return report


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if NEEDS_EXTRA.search(item.nodeid):
            item.add_marker("extra")
    items.sort(key=lambda item: LONGEST.index(item.path.name) if item.path.name in LONGEST else len(LONGEST))
    gc.freeze()  # Spares the collector all that is imported.
    if "triton" in sys.modules:  # It comes with vLLM, and reports what is left at exit.
        atexit.register(gc.unfreeze)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama with a chat template."""
    from support.models import write_model  # torch reads its number of threads as it is imported.

    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def adult():
    """5,000 rows of the UCI Adult table, which is not part of the repository."""
    path = DATA / "guessing" / "adult_first5000.csv"
    if not path.exists():
        pytest.skip(f"The real table is not at {path}")
    return path
