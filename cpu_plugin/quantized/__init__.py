"""Matmuls that read packed weights with the CPU's vector instructions."""
