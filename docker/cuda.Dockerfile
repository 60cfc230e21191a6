# syntax=docker/dockerfile:1
# vLLM's own image for NVIDIA, with the plugins.
ARG BASE=vllm/vllm-openai:v0.36.0
FROM ${BASE}

RUN --mount=type=bind,target=/source,rw /source/docker/install
COPY docker/health-check /usr/local/bin/
HEALTHCHECK --start-period=20m --interval=30s --timeout=15s CMD ["health-check"]
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
