# From the repository's root: docker buildx bake -f docker/docker-bake.hcl [TARGET]

variable "REPOSITORY" {
  default = "vllm-platform-plugins"
}

variable "RELEASE" {
  default = "local"
}

# For Ascend only: see scripts/install-ascend --help.
variable "TORCH_CPU_INDEX" {
  default = ""
}

group "default" {
  targets = ["cuda", "rocm", "ascend", "cpu"]
}

target "image" {
  matrix     = { hardware = ["cuda", "rocm", "ascend", "cpu"] }
  name       = hardware
  context    = "."
  dockerfile = "docker/${hardware}.Dockerfile"
  tags       = ["${REPOSITORY}:${RELEASE}-${hardware}"]
  args       = hardware == "ascend" ? { TORCH_CPU_INDEX = TORCH_CPU_INDEX } : {}
}
