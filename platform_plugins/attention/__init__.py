"""Our kernels as vLLM attention backends."""
