"""The vendor's fused operators as `FusedKernels`, with their documented limits."""

from functools import cache

import torch
import torch_npu

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_ROTARY_DIM_LIMIT = 896
_ROTARY_HEADS_LIMIT = 1000


def objection(x: torch.Tensor, *others: torch.Tensor | None) -> str | None:
    if x.device.type != "npu":
        return f"the input is on {x.device.type}"
    if x.dtype not in _DTYPES:
        return f"the fused operator does not take {x.dtype}"
    if any(other is not None and other.dtype != x.dtype for other in others):
        return "the fused operator does not take inputs of mixed types"
    return None


def rotary_objection(num_heads: int, rotary_dim: int, amplitude: float) -> str | None:
    if amplitude > 1:
        return "the fused operator takes no cosines above 1"
    if rotary_dim % 2 or rotary_dim >= _ROTARY_DIM_LIMIT:
        return f"the fused operator does not rotate {rotary_dim} channels"
    if num_heads >= _ROTARY_HEADS_LIMIT:
        return f"the fused operator does not take {num_heads} heads"
    return None


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None, epsilon: float
) -> torch.Tensor:
    if not x.numel():
        return torch.empty_like(x)
    rows = x.reshape(-1, x.shape[-1])
    return torch_npu.npu_rms_norm(rows, _gamma(x, weight), epsilon)[0].view(x.shape)


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor | None, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    gamma = _gamma(x, weight)
    if gamma.dtype != x.dtype or x.shape != residual.shape or not x.numel():
        # Only the plain norm takes a float32 weight, which Gemma's 1 + w needs.
        total = x + residual
        return rms_norm(total, gamma, epsilon), total
    normed, _, total = torch_npu.npu_add_rms_norm(x, residual, gamma, epsilon)
    return normed, total


def swiglu(x: torch.Tensor) -> torch.Tensor:
    if not x.numel():
        return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
    return torch_npu.npu_swiglu(x.contiguous(), -1)


def rotate(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False
) -> torch.Tensor:
    if not x.numel():
        return torch.empty_like(x)
    rotary_dim = cos.shape[-1]
    # As one batch: when interleaving, batches times heads must stay under 1000.
    rotated = torch_npu.npu_rotary_mul(
        x[None, ..., :rotary_dim].contiguous(),
        cos[None, :, None].contiguous(),
        sin[None, :, None].contiguous(),
        "interleave" if interleaved else "half",
    )[0]
    if rotary_dim == x.shape[-1]:
        return rotated
    return torch.cat((rotated, x[..., rotary_dim:]), dim=-1)


def rotates_pairs(table: torch.Tensor) -> bool:
    return table.shape[-1] % 32 == 0


def rotate_pair(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    table: torch.Tensor,
    head_size: int,
    interleaved: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """table: [num_positions, rotary_dim], cosines first. The inputs may be strided."""
    turned = torch_npu.npu_mrope(
        positions,
        query.reshape(len(positions), -1),
        key.reshape(len(positions), -1),
        table,
        head_size,
        mrope_section=[0, 0, 0],
        rotary_mode="interleave" if interleaved else "half",
    )
    return turned[0].view(query.shape), turned[1].view(key.shape)


def _gamma(x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    if weight is None:
        return _ones(x.shape[-1], x.dtype, x.device)
    return weight if weight.dtype == x.dtype else weight.float()


@cache
def _ones(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.ones(size, dtype=dtype, device=device)
