"""Qwen3.5's gated-delta-net layer on `kernels.gated_delta`, without Triton."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    QwenGatedDeltaNetAttention,
)
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend

from platform_plugins.kernels.gated_delta import causal_convolution, gated_delta_rule
from platform_plugins.kernels.pools import read_blocks, write_blocks
from platform_plugins.kernels.upload import upload

Core = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""From [num_tokens, ...] Q, K and V side by side, b and a, to the heads' outputs."""


@dataclass(frozen=True)
class Sequences:
    """Requests with equally many tokens in this step."""

    tokens: torch.Tensor
    """[count, length] rows of the batch."""
    read: torch.Tensor | None
    """[count] blocks with their state; None for requests that have none yet."""
    write: torch.Tensor


class StateStepBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # vLLM's is abstract
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> list[Sequences]:
        common = common_attn_metadata
        starts = common.query_start_loc_cpu.tolist()
        ends = common.seq_lens_cpu_upper_bound.tolist()  # exact, with no speculation
        # With prefix caching, a state moves on to a new block at each boundary, and
        # leaves the old one for others. So it is read from one and written to the next.
        cached = self.vllm_config.cache_config.enable_prefix_caching
        span = self.kv_cache_spec.block_size if cached else 2**62
        alike: dict[tuple[int, bool], list[tuple[int, ...]]] = {}
        for request, end in enumerate(ends[: len(starts) - 1]):
            if length := starts[request + 1] - starts[request]:
                columns = max(end - length - 1, 0) // span, (end - 1) // span
                row = (request, starts[request], *columns)
                alike.setdefault((length, end > length), []).append(row)

        step, table = [], common.block_table_tensor
        for (length, has_state), rows in alike.items():
            requests, firsts, old, new = upload(rows, self.device).unbind(1)
            step.append(
                Sequences(
                    firsts[:, None] + torch.arange(length, device=self.device),
                    table[requests, old].long() if has_state else None,
                    table[requests, new].long(),
                )
            )
        return step


class TorchGatedDeltaBackend(GDNAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "TORCH_GATED_DELTA"

    @staticmethod
    def get_builder_cls() -> type[Any]:
        return StateStepBuilder


class TorchGatedDeltaNet(QwenGatedDeltaNetAttention):
    def get_attn_backend(self) -> type[Any]:
        return TorchGatedDeltaBackend

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return _around(self, hidden_states, self.core)

    def core(self, qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
        return _cached_core(qkv, b, a, self.prefix)


def uncached_forward(layer: Any, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
    """One whole sequence through any platform's layer, leaving its cache alone."""

    def core(*inputs: torch.Tensor) -> torch.Tensor:
        output = _advance(layer, [x[None] for x in inputs], None, None)[0]
        return output[0].to(hidden_states.dtype)

    return _around(layer, hidden_states, core)


def _around(layer: Any, hidden_states: torch.Tensor, core: Core) -> torch.Tensor:
    qkvz, _ = layer.in_proj_qkvz(hidden_states)
    ba, _ = layer.in_proj_ba(hidden_states)
    if layer.gqa_interleaved_layout:
        *parts, z, b, a = layer.fix_query_key_value_ordering(qkvz, ba)
        qkv = torch.cat([part.flatten(1) for part in parts], dim=-1)
    else:
        qkv, z = qkvz.tensor_split([layer.conv_dim // layer.tp_size], dim=-1)
        b, a = layer.split_ba(ba)
    heads = core(qkv, b, a)
    return layer._output_projection(heads, z.reshape(heads.shape))


@torch.library.custom_op("platform_plugins::gated_delta", mutates_args=())
def _cached_core(
    qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, name: str
) -> torch.Tensor:
    context = get_forward_context()
    layer, output = context.no_compile_layers[name], _zeros(qkv, b, a, name)
    # vLLM's profiling run has no cache.
    for group in (context.attn_metadata or {}).get(name, ()):
        windows, states = layer.kv_cache[:2]
        turned = (lambda x: x.mT) if is_conv_state_dim_first() else (lambda x: x)
        window = state = None
        # A new request's block is not read at all: it holds whatever was there before.
        if group.read is not None:
            window = turned(read_blocks(windows, group.read))
            state = read_blocks(states, group.read)
        inputs = [x[group.tokens] for x in (qkv, b, a)]
        heads, window, state = _advance(layer, inputs, window, state)
        output[group.tokens] = heads.to(output.dtype)
        write_blocks(windows, group.write, turned(window))
        write_blocks(states, group.write, state)
    return output


def _zeros(qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, name: str) -> Any:
    layer = get_forward_context().no_compile_layers[name]
    return qkv.new_zeros(qkv.shape[0], b.shape[-1], layer.head_v_dim)


_cached_core.register_fake(_zeros)


def _advance(
    layer: Any,
    inputs: list[torch.Tensor],
    window: torch.Tensor | None,
    state: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    qkv, b, a = inputs
    if window is None or state is None:
        window = qkv.new_zeros(len(qkv), layer.conv_kernel_size - 1, qkv.shape[-1])
        state = qkv.new_zeros(len(qkv), b.shape[-1], layer.head_v_dim, layer.head_k_dim)
    mixed, window = causal_convolution(qkv, window, layer.conv1d.weight.flatten(1))
    width = layer.key_dim // layer.tp_size
    query, key, value = mixed.tensor_split([width, 2 * width], dim=-1)
    output, state = gated_delta_rule(
        query.unflatten(-1, (-1, layer.head_k_dim)),
        key.unflatten(-1, (-1, layer.head_k_dim)),
        value.unflatten(-1, (-1, layer.head_v_dim)),
        decay=-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias),
        beta=b.float().sigmoid() * layer.beta_scale,
        state=state.float(),
    )
    return output, window, state
