"""vLLM's layers on packed weights, whichever format they came from."""
