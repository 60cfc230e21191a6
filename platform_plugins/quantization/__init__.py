"""AWQ, GPTQ, compressed-tensors and GGUF files as vLLM quantization methods."""
