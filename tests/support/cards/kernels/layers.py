"""Norms, activations, rotation and the routing of experts."""

import warnings
from functools import partial

import torch
import torch.nn.functional as F
import vllm._moe_C_stable_libtorch  # noqa: F401

from tests.support.cards.kernels import stands_in_for


@stands_in_for("_C::weak_ref_tensor")
def weak_ref_tensor(input):
    return input.detach()


@stands_in_for("_C::rms_norm")
def rms_norm(result, input, weight, epsilon):
    normed = F.rms_norm(input.float(), input.shape[-1:], eps=epsilon).to(input.dtype)
    result.copy_(normed if weight is None else normed * weight)


@stands_in_for("_C::fused_add_rms_norm")
def fused_add_rms_norm(input, residual, weight, epsilon):
    rms_norm(input, residual.add_(input), weight, epsilon)


def _gated(activation, input, **rest):
    gate, up = input.chunk(2, dim=-1)
    rest.get("result", rest.get("out")).copy_(
        activation(gate.float()).to(up.dtype) * up
    )


_tanh_gelu = partial(F.gelu, approximate="tanh")
stands_in_for("_C::silu_and_mul")(partial(_gated, F.silu))
stands_in_for("_C::gelu_and_mul")(partial(_gated, F.gelu))
stands_in_for("_C::gelu_tanh_and_mul")(partial(_gated, _tanh_gelu))


@stands_in_for("_C::rotary_embedding")
def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox, **_):
    cos, sin = cos_sin_cache[positions.flatten(), None].float().chunk(2, dim=-1)
    half = cos.shape[-1]
    for x in (query,) if key is None else (query, key):
        turned = x.view(len(cos), -1, head_size)[..., : 2 * half]
        a, b = (
            turned.split(half, -1) if is_neox else (turned[..., ::2], turned[..., 1::2])
        )
        first, second = a * cos - b * sin, b * cos + a * sin
        a.copy_(first)
        b.copy_(second)


@stands_in_for("_moe_C::topk_softmax")
def topk_softmax(topk_weights, topk_indices, gating_output, renormalize, bias, **_):
    assert bias is None
    # As the kernel does, so that padding picks experts that exist.
    scores = gating_output.float().softmax(-1).nan_to_num(0)
    weights, indices = scores.topk(topk_weights.shape[1])
    topk_indices.copy_(indices)
    topk_weights.copy_(F.normalize(weights, p=1) if renormalize else weights)


@stands_in_for("_moe_C::grouped_topk")
def grouped_topk(
    scores,
    n_group,
    topk_group,
    topk,
    renormalize,
    routed_scaling_factor,
    bias,
    scoring_func,
    **_,
):
    scores = (scores.float().sigmoid() if scoring_func else scores.float()).nan_to_num(
        0
    )
    groups = (scores + bias).unflatten(1, (n_group, -1))
    best = groups.topk(2).values.sum(-1).topk(topk_group).indices
    is_out = torch.ones(groups.shape[:2], dtype=torch.bool).scatter(1, best, False)
    indices = groups.masked_fill(is_out[..., None], -torch.inf).flatten(1).topk(topk)[1]
    weights = scores.gather(1, indices)
    weights = F.normalize(weights, p=1) if renormalize else weights
    return weights * routed_scaling_factor, indices.int()


@stands_in_for("_moe_C::moe_align_block_size")
def moe_align_block_size(
    topk_ids,
    num_experts,
    block_size,
    sorted_token_ids,
    experts_ids,
    num_tokens_post_pad,
    **_,
):
    sorted_token_ids.fill_(topk_ids.numel())
    experts_ids.fill_(-1)
    block = 0
    for expert in range(num_experts):
        (rows,) = (topk_ids.flatten() == expert).nonzero(as_tuple=True)
        sorted_token_ids[block * block_size :][: len(rows)] = rows
        end = block - (-len(rows) // block_size)
        experts_ids[block:end], block = expert, end
    num_tokens_post_pad.fill_(block * block_size)


@stands_in_for("_moe_C::moe_sum")
def moe_sum(input, output, **_):
    output.copy_(input.float().sum(1))


_aten = torch.library.Library("aten", "IMPL")
# cuBLAS can hand out its fp32 sums, and torch has no such matmul for the CPU.
_aten.impl("mm.dtype", lambda a, b, dtype: (a.float() @ b.float()).to(dtype), "CPU")


def _mm(stock, keys, a, b, **out):
    """Torch's 16-bit matmul sums in fp32 too, but is five times slower for a prompt."""
    is_narrow = a.dtype == b.dtype and a.dtype in (torch.float16, torch.bfloat16)
    if not is_narrow or len(a) < 16 or b.numel() < 1 << 18:
        return stock.call_boxed(keys, a, b, **out)
    sums = a.float() @ b.float()
    return out["out"].resize_(sums.shape).copy_(sums) if out else sums.to(a.dtype)


with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    for _name in ("mm", "mm.out"):
        _stock = torch.library.get_kernel(f"aten::{_name}", "CPU")
        _aten.impl(_name, partial(_mm, _stock), "CPU", with_keyset=True)
