"""Repeats a decode step's kernel calls with no model code, as CUDA graphs do."""
