"""Transformers' gated delta rule, in place of vLLM's kernels for it.

Triton's interpreter cannot run those. The state stays in vLLM's own cache.
"""

import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import (
    torch_recurrent_gated_delta_rule,
)
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first


def forward_core(layer, mixed_qkv, b, a, core_attn_out):
    metadata = (get_forward_context().attn_metadata or {}).get(layer.prefix)
    if metadata is None:
        return
    windows, states = layer.kv_cache[:2]
    if not is_conv_state_dim_first():
        windows = windows.transpose(-1, -2)
    starts = metadata.non_spec_query_start_loc.tolist()
    for request in range(metadata.num_decodes + metadata.num_prefills):
        rows = slice(*starts[request : request + 2])
        slot = metadata.non_spec_state_indices_tensor[request]
        window, state = windows[slot], states[slot]
        if metadata.num_prefills and not metadata.has_initial_state[request]:
            window.zero_()
            state.zero_()
        core_attn_out[rows] = _advance(
            layer, window, state, mixed_qkv[rows], b[rows].float(), a[rows].float()
        )


def _advance(layer, window, state, mixed_qkv, b, a):
    inputs = torch.cat([window.float(), mixed_qkv.T.float()], dim=1)
    window.copy_(inputs[:, -window.shape[1] :])
    mixed = F.silu(F.conv1d(inputs, layer.conv1d.weight.float(), groups=len(inputs))).T
    query, key, value = mixed[None].tensor_split(
        [layer.key_dim // layer.tp_size, 2 * layer.key_dim // layer.tp_size], dim=-1
    )
    output, last = torch_recurrent_gated_delta_rule(
        query.unflatten(-1, (-1, layer.head_k_dim)),
        key.unflatten(-1, (-1, layer.head_k_dim)),
        value.unflatten(-1, (-1, layer.head_v_dim)),
        g=(-layer.A_log.float().exp() * F.softplus(a + layer.dt_bias))[None],
        beta=b.sigmoid()[None],
        initial_state=state.mT[None].float(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    state.copy_(last[0].mT)
    return output[0]
