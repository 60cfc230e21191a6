"""Lets headroom serve the models that vLLM refuses in float16, such as Gemma 3.

`--dtype auto` still avoids float16 for them.
"""

from collections.abc import Callable

import torch
from vllm.config import ModelConfig, VllmConfig, model

from platform_plugins import reliance
from platform_plugins.guards.base import SetupPart
from platform_plugins.options import options_of
from platform_plugins.refusals import NeedsGuard


class Float16Setup(SetupPart):
    _vllms_check: Callable[[str, torch.dtype], None] | None = None
    """Put off until it is known whether headroom runs."""

    def install(self) -> None:
        if not reliance.broken("float16"):
            self._vllms_check = model._check_valid_dtype
            model._check_valid_dtype = lambda model_type, dtype: None

    def check_config(self, config: VllmConfig) -> None:
        options, speculation = options_of(config), config.speculative_config
        if not (options.enforcing and options.headroom):
            self._check_dtype(config.model_config, "the options turn it off")
        if config.model_config.dtype != torch.float16:
            self.check_can_be_off(config, "only float16 needs it")
        draft = speculation and speculation.draft_model_config
        if draft and draft is not speculation.target_model_config:
            self._check_dtype(draft, "it is a draft model")

    def check_can_be_off(self, config: VllmConfig, why_off: str) -> None:
        options = options_of(config)
        if options.headroom_factors and options.runs("headroom"):
            raise NeedsGuard(f"--headroom-factors cannot apply: {why_off}.")
        self._check_dtype(config.model_config, why_off)

    def _check_dtype(self, config: ModelConfig, why_off: str) -> None:
        if self._vllms_check is None:
            return
        try:
            self._vllms_check(config.hf_config.model_type, config.dtype)
        except ValueError as error:
            raise NeedsGuard(f"{error} Headroom cannot help: {why_off}.") from None
