"""What a model's folder holds besides weights, where vLLM would misread it."""
