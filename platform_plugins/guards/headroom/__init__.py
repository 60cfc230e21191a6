"""Keeps float16 activations in range, by powers of two that cancel out."""
