# syntax=docker/dockerfile:1
# vLLM's own image for CPUs, with the plugins. It has the C compiler that they use.
ARG BASE=vllm/vllm-openai-cpu:v0.36.0
FROM ${BASE}

RUN --mount=type=bind,target=/source,rw /source/docker/install
# Otherwise vLLM's own CPU platform would serve, without our kernels.
ENV VLLM_PLATFORM_HARDWARE=cpu
COPY docker/health-check /usr/local/bin/
HEALTHCHECK --start-period=20m --interval=30s --timeout=15s CMD ["health-check"]
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
