"""Everything that registers with vLLM or relies on its private names."""
