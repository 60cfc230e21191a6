"""Packed weights, and the matmuls that read them."""
