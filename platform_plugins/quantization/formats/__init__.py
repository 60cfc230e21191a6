"""Each format in safetensors: its settings, its tensors and its vLLM config class."""
