# MODEL=Qwen/Qwen3-8B docker compose -f docker/compose.yaml --profile cuda up
name: vllm-platform-plugins

x-server: &server
  command: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} ${ARGS:-}
  ports: ["${ADDRESS:-127.0.0.1}:${PORT:-8000}:8000"]
  environment: [HF_TOKEN, VLLM_API_KEY]
  volumes: ["cache:/root/.cache"]
  ipc: host  # workers share memory
  restart: unless-stopped

services:
  cuda:
    <<: *server
    profiles: [cuda]
    image: ${REPOSITORY:-vllm-platform-plugins}:${RELEASE:-local}-cuda
    build:
      context: ..
      dockerfile: docker/cuda.Dockerfile
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  rocm:
    <<: *server
    profiles: [rocm]
    image: ${REPOSITORY:-vllm-platform-plugins}:${RELEASE:-local}-rocm
    build:
      context: ..
      dockerfile: docker/rocm.Dockerfile
    devices: [/dev/kfd, /dev/dri]
    # An image has no render group, so it goes by number: getent group render
    group_add: [video, "${RENDER_GID:-109}"]
    cap_add: [SYS_PTRACE]
    security_opt: ["seccomp=unconfined"]

  ascend:
    <<: *server
    profiles: [ascend]
    image: ${REPOSITORY:-vllm-platform-plugins}:${RELEASE:-local}-ascend
    build:
      context: ..
      dockerfile: docker/ascend.Dockerfile
      args: [TORCH_CPU_INDEX]
    # Add a /dev/davinciN for each further card.
    devices: [/dev/davinci0, /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc]
    volumes:
      - cache:/root/.cache
      - /usr/local/dcmi:/usr/local/dcmi:ro
      - /usr/local/bin/npu-smi:/usr/local/bin/npu-smi:ro
      - /usr/local/Ascend/driver/lib64:/usr/local/Ascend/driver/lib64:ro
      - /usr/local/Ascend/driver/version.info:/usr/local/Ascend/driver/version.info:ro
      - /etc/ascend_install.info:/etc/ascend_install.info:ro

  cpu:
    <<: *server
    profiles: [cpu]
    image: ${REPOSITORY:-vllm-platform-plugins}:${RELEASE:-local}-cpu
    build:
      context: ..
      dockerfile: docker/cpu.Dockerfile

volumes:
  cache:
