"""Kernels and their references. Imports torch and Triton only, never vLLM."""
