"""Lets headroom serve the models that vLLM refuses in float16, such as Gemma 3.

`--dtype auto` still avoids float16 for them.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import VllmConfig, model

from platform_plugins.options import OptionError, options_of

_deferred: list[Callable[[str, Any], None]] = []


def defer_float16_refusal() -> None:
    _deferred.append(model._check_valid_dtype)
    model._check_valid_dtype = lambda model_type, dtype: None


def check_config(config: VllmConfig) -> None:
    options, speculation = options_of(config), config.speculative_config
    if not (options.enforcing and options.headroom):
        _refuse_float16(config.model_config, "the options turn it off")
    if config.model_config.dtype != torch.float16:
        do_without_headroom(config, "only float16 needs it")
    draft = speculation and speculation.draft_model_config
    if draft and draft is not speculation.target_model_config:
        _refuse_float16(draft, "it is a draft model")


def do_without_headroom(config: VllmConfig, why: str) -> None:
    """Raises if the options or the model need it."""
    if (options := options_of(config)).headroom_factors and options.runs("headroom"):
        raise OptionError(f"--headroom-factors cannot apply: {why}.")
    _refuse_float16(config.model_config, why)


def _refuse_float16(config: Any, why: str) -> None:
    try:
        for stock_check in _deferred:
            stock_check(config.hf_config.model_type, config.dtype)
    except ValueError as error:
        raise ValueError(f"{error} Headroom cannot help: {why}.") from None
