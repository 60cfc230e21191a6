"""Lets headroom serve the models that vLLM refuses in float16, such as Gemma 3.

A patch, since vLLM refuses before a platform sees the configuration. `--dtype auto`
still avoids float16 for them. Delete it when a platform can vouch for a dtype.
"""

from vllm.config import VllmConfig, model

from platform_plugins.options import read_options

_stock_check = model._check_valid_dtype


def defer_float16_refusal() -> None:
    model._check_valid_dtype = lambda model_type, dtype: None


def refuse_float16_without_headroom(vllm_config: VllmConfig) -> None:
    config = vllm_config.model_config
    if not read_options(vllm_config.additional_config).enforces("headroom"):
        _stock_check(config.hf_config.model_type, config.dtype)
