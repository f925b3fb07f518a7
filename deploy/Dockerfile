# From the repository's root: docker build -f deploy/Dockerfile -t counterturn .
# A devel image, since vLLM and the learner compile some kernels when they start.
ARG BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM ${BASE}

# KubeRay starts Ray through bash and may probe it with wget. The preStop hooks need procps.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        bash bubblewrap build-essential ca-certificates libibverbs1 ibverbs-providers libnuma1 procps \
        python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

ARG EXTRAS=gpu
RUN case "${EXTRAS}" in *scienceworld*) \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends default-jre-headless \
        && rm -rf /var/lib/apt/lists/* ;; \
    esac
WORKDIR /opt/counterturn
COPY . .
# Each ALFWorld instance loads a copy of a library that is compiled here, so its debugging symbols are left out.
RUN LDFLAGS=-s pip install --no-cache-dir -c deploy/constraints.txt ".[${EXTRAS}]"
# Without these kernels, every new pod downloads and compiles them for minutes. A build sees no GPU, and vLLM's command
# line fails unless it finds a device. The kernels are chosen by torch's CUDA version.
RUN if command -v vllm; then PIP_NO_CACHE_DIR=1 VLLM_TARGET_DEVICE=cpu vllm download-kernels; fi

# Unless its home holds this file, a Ray head asks three cloud metadata addresses where it runs, statistics or not.
RUN useradd --create-home --uid 10001 --user-group trainer \
    && echo '{}' > /home/trainer/ray_bootstrap_config.yaml \
    && install -d -o trainer -g trainer /runs /cache
USER 10001
WORKDIR /home/trainer
ENV HF_HOME=/cache VLLM_CACHE_ROOT=/cache/vllm TORCHINDUCTOR_CACHE_DIR=/cache/inductor
ENV RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1

CMD ["counterturn", "--help"]
