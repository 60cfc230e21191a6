"""GGUF files, from the name on the command line to packed weights."""

# The quantization method and the load format. Not "gguf": vllm-gguf-plugin registers
# that name, and whichever plugin loaded last would silently replace the other.
METHOD = "packed_gguf"
