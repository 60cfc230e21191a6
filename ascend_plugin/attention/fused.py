"""The two operator calls: one writes the cache, and one attends to it.

Each cache is a contiguous [num_blocks, 128, num_kv_heads, padded head size].
"""

import torch
import torch_npu
from torch.nn.functional import pad

from ascend_plugin.attention.in_flight import IN_FLIGHT
from ascend_plugin.attention.plan import FusedPlan

_PRECISE = 0


def write_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    plan: FusedPlan,
) -> None:
    """Stores [num_tokens, num_kv_heads, head_size] keys and values in their slots."""
    if not len(plan.slots):
        return
    key = _as_operand(key[plan.written_tokens], key_cache.shape[-1])
    value = _as_operand(value[plan.written_tokens], value_cache.shape[-1])
    # The default mode is for a cache in the NZ format.
    torch_npu.npu_scatter_pa_kv_cache(
        key, value, key_cache, value_cache, plan.slots, cache_mode="Norm"
    )
    IN_FLIGHT.hold(key, value, plan.slots)


def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    output: torch.Tensor,
    plan: FusedPlan,
    scale: float,
) -> None:
    """query, output: [num_tokens, num_heads, head_size]."""
    _, num_heads, head_size = query.shape
    _, block_size, num_kv_heads, width = key_cache.shape
    for launch in plan.launches:
        queries = _as_operand(query[launch.tokens], width)
        if launch.arguments["input_layout"] == "BSH":
            queries = queries.view(len(queries), 1, -1)
        target = output[launch.tokens]
        fits = head_size == width and target.is_contiguous()
        result = target.view(queries.shape) if fits else torch.empty_like(queries)
        unused = query.new_empty(1)
        torch_npu.npu_fused_infer_attention_score.out(
            queries,
            key_cache.flatten(2),
            value_cache.flatten(2),
            atten_mask=launch.mask,
            block_table=launch.block_table,
            block_size=block_size,
            num_heads=num_heads,
            num_key_value_heads=num_kv_heads,
            scale=scale,
            inner_precise=_PRECISE,
            out=[result, unused],
            **launch.arguments,
        )
        IN_FLIGHT.hold(queries, result, unused, *launch.own_tensors)
        if not fits:
            target.copy_(result.view(-1, num_heads, width)[..., :head_size])
    IN_FLIGHT.fence()


def _as_operand(heads: torch.Tensor, width: int) -> torch.Tensor:
    if heads.shape[-1] < width:
        heads = pad(heads, (0, width - heads.shape[-1]))
    return heads.contiguous()
