"""Qwen3.5's gated-delta-net layer on gated_delta.c."""

from functools import cache
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from cpu_plugin.native import gated_delta
from cpu_plugin.native.conformance import gated_delta_check
from platform_plugins.attention.gated_delta import TorchGatedDeltaNet
from platform_plugins.kernel_choice import choose
from platform_plugins.kernels.conformance.runner import run_check


class NativeGatedDeltaNet(TorchGatedDeltaNet):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sizes = self.head_k_dim, self.head_v_dim, self.conv_kernel_size
        self.choice = choose(
            "gated delta nets",
            ["native"],
            lambda _: _objection(sizes),
            lambda _: _failure(sizes),
            reference="plain torch",
        )

    @property
    def is_native(self) -> bool:
        return self.choice.kernel == "native"

    def core(self, qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
        if not self.is_native:
            return super().core(qkv, b, a)
        output = qkv.new_zeros(*b.shape, self.head_v_dim)
        self.advance([qkv, b, a], output)
        return output

    def advance(
        self, inputs: list[torch.Tensor], output: torch.Tensor, commit: bool = True
    ) -> None:
        """Without `commit`, the requests' states stay as they were."""
        # vLLM's profiling run has no cache.
        for group in (get_forward_context().attn_metadata or {}).get(self.prefix, ()):
            taps, (windows, states, *_) = self.conv1d.weight.flatten(1), self.kv_cache
            layer = gated_delta.Layer(
                taps, self.A_log, self.dt_bias, self.beta_scale, windows, states
            )
            write = group.write if commit else None
            gated_delta.advance(layer, inputs, output, group.tokens, group.read, write)


def _objection(sizes: tuple[int, int, int]) -> str | None:
    if get_current_vllm_config().compilation_config.mode:
        return "cannot be traced by torch.compile"
    if is_conv_state_dim_first():
        return "reads windows whose channels are side by side"
    return gated_delta.objection(*sizes)


@cache
def _failure(sizes: tuple[int, int, int]) -> str | None:
    return run_check(gated_delta_check(*sizes, torch.get_default_dtype())).reason
