"""layers.c as `FusedKernels`. C trusts its arguments, so shapes are checked here."""

import torch

from cpu_plugin.native import library
from cpu_plugin.native.compiler import TYPES
from platform_plugins.kernels.fused_layers import Pair


def objection(x: torch.Tensor, *others: torch.Tensor | None) -> str | None:
    if torch.compiler.is_compiling():
        return "torch.compile cannot trace the native kernel"
    if not x.is_cpu or x.dtype not in TYPES:
        return f"the native kernel does not take {x.dtype} on {x.device.type}"
    for other in others:
        if other is not None and other.dtype != x.dtype:
            return "the native kernel does not take inputs of mixed types"
    return None


def rotary_objection(num_heads: int, rotary_dim: int, amplitude: float) -> str | None:
    return f"{rotary_dim} channels do not make pairs" if rotary_dim % 2 else None


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None, epsilon: float
) -> torch.Tensor:
    return _norm(x.contiguous(), None, None, weight, epsilon)


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor | None, epsilon: float
) -> Pair:
    if x.shape != residual.shape:
        x, residual = torch.broadcast_tensors(x, residual)
    x, residual = x.contiguous(), residual.contiguous()
    total = torch.empty_like(x)
    return _norm(x, residual.data_ptr(), total.data_ptr(), weight, epsilon), total


def swiglu(x: torch.Tensor) -> torch.Tensor:
    *leading, width = x.shape
    if width % 2:
        raise ValueError(f"{width} channels do not split into gates and values")
    x, out = x.contiguous(), x.new_empty((*leading, width // 2))
    library.load().swiglu(
        x.data_ptr(),
        out.data_ptr(),
        x.numel() // width,
        width // 2,
        TYPES[x.dtype],
        torch.get_num_threads(),
    )
    return out


def rotate(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False
) -> torch.Tensor:
    out = x.new_empty(x.shape)
    _rotate(x, 0, cos, sin, out, interleaved)
    return out


def rotate_heads_first(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> torch.Tensor:
    """As `rotate`, for [1, num_heads, num_tokens, head_size] as in Transformers."""
    _, num_heads, _, head_size = x.shape
    out = x.new_empty_strided(x.shape, (x.numel(), head_size, num_heads * head_size, 1))
    _rotate(x, 2, cos, sin, out, False)
    return out


def _rotate(
    x: torch.Tensor,
    token_axis: int,
    cos: torch.Tensor,
    sin: torch.Tensor,
    out: torch.Tensor,
    interleaved: bool,
) -> None:
    """The heads are axis 1 of x."""
    shape, angles = x.shape, cos.shape
    if angles[-2] != shape[token_axis] or angles[-1] > shape[-1] or sin.shape != angles:
        raise ValueError(f"angles of {tuple(angles)} do not fit {tuple(shape)}")
    if (strides := x.stride())[-1] != 1:
        x = x.contiguous()
        strides = x.stride()
    cos, sin = cos.contiguous(), sin.contiguous()
    library.load().rotate(
        x.data_ptr(),
        cos.data_ptr(),
        sin.data_ptr(),
        out.data_ptr(),
        shape[token_axis],
        shape[1],
        shape[-1],
        angles[-1] // 2,
        strides[token_axis],
        strides[1],
        interleaved,
        TYPES[x.dtype],
        torch.get_num_threads(),
    )


def _norm(
    x: torch.Tensor,
    residual: int | None,
    total: int | None,
    weight: torch.Tensor | None,
    epsilon: float,
) -> torch.Tensor:
    width, out = x.shape[-1], torch.empty_like(x)
    if weight is not None and not (weight.shape == (width,) and weight.is_contiguous()):
        weight = weight.expand(width).contiguous()
    library.load().rms_norm(
        x.data_ptr(),
        residual,
        None if weight is None else weight.data_ptr(),
        out.data_ptr(),
        total,
        x.numel() // width,
        width,
        TYPES[x.dtype],
        0 if weight is None else TYPES[weight.dtype],
        epsilon,
        torch.get_num_threads(),
    )
    return out
