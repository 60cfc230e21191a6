"""vLLM's LoRA layers on lora.c."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from cpu_plugin.native import library, lora
from cpu_plugin.native.compiler import TYPES, why_not
from cpu_plugin.native.conformance import lora_check
from cpu_plugin.replay.steps import MAX_TOKENS
from platform_plugins.engine.platforms.lora import TorchPunicaWrapper
from platform_plugins.kernel_choice import choose
from platform_plugins.kernels.conformance.runner import run_check


class NativePunicaWrapper(TorchPunicaWrapper):
    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: tuple[Tensor, ...],
        lora_b_stacked: tuple[Tensor, ...],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # vLLM would zero it, but only the rows that were written are read.
        shape = len(lora_b_stacked), len(x), lora_b_stacked[0].shape[-1]
        kwargs["buffer"] = x.new_empty(shape, dtype=torch.float32)
        super().add_lora_linear(y, x, lora_a_stacked, lora_b_stacked, *args, **kwargs)

    def _multiply_slots(
        self, y: Tensor, x: Tensor, stack: Tensor, slots: Tensor, *args: Any
    ) -> None:
        # A matmul is faster for a prompt.
        if torch.compiler.is_compiling() or len(x) > MAX_TOKENS:
            super()._multiply_slots(y, x, stack, slots, *args)
        else:
            lora.multiply(y, x, stack, slots, *args)


@cache
def is_chosen() -> bool:
    def objection(_: str) -> str | None:
        return why_not(lambda: library.load().apply_adapters)

    def check(_: str) -> str | None:
        results = (run_check(lora_check(dtype)) for dtype in TYPES)
        return next((result.reason for result in results if result.reason), None)

    choice = choose("LoRA", ["native"], objection, check, reference="plain torch")
    return choice.kernel == "native"
