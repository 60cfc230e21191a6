"""Attention and the small layers in C, and what builds all of the CPU's C."""
