# syntax=docker/dockerfile:1
# Huawei's CANN image for the 910B, which has no torch of its own.
ARG BASE=ascendai/cann:9.1.0-910b-ubuntu22.04-py3.12
FROM ${BASE}

# The index of PyTorch's CPU builds: see scripts/install-ascend --help.
ARG TORCH_CPU_INDEX
RUN --mount=type=bind,target=/source,rw \
    PIP_NO_CACHE_DIR=1 /source/scripts/install-ascend --no-card
COPY docker/with-cann /usr/local/bin/
COPY docker/health-check /usr/local/bin/
HEALTHCHECK --start-period=20m --interval=30s --timeout=15s CMD ["health-check"]
EXPOSE 8000
ENTRYPOINT ["with-cann", "vllm", "serve"]
