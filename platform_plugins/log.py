"""Loggers that follow vLLM's logging settings without importing vLLM."""

import logging


def get_logger(module_name: str) -> logging.Logger:
    return logging.getLogger(f"vllm.{module_name}")
