"""The vLLM under test, for the few tests whose right answer depends on it."""

from importlib.metadata import version

IS_VLLM_0_35 = version("vllm").startswith("0.35.")
