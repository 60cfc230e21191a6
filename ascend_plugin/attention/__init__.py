"""Paged attention on CANN's fused operator. Only `backend` imports vLLM."""
