"""The `vllm-platform` command."""
