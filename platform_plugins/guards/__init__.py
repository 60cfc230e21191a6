"""What the guards decide. `engine` connects them to vLLM."""
