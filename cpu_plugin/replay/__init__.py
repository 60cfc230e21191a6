"""Repeats a small step's kernel calls without the model's Python, as CUDA graphs do."""
