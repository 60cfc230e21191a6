"""The kernels as operators that torch.compile does not look into.

vLLM traces a model once for every batch size, so whatever depends on the number of
tokens has to be decided in here.
"""

from dataclasses import astuple
from functools import cache
from typing import Any

import torch
from torch import Tensor

from platform_plugins.kernels.quantized.dequantize import ENCODINGS
from platform_plugins.kernels.quantized.triton_gemm import launch, unfused
from platform_plugins.kernels.quantized.triton_gemm.layout import Layout
from platform_plugins.kernels.quantized.weight import PackedWeight


def describe(layout: Layout) -> str:
    """An operator's arguments cannot be objects. `form` is this, or an encoding."""
    return ",".join(str(int(field)) for field in astuple(layout))


@cache
def _layout(form: str) -> Layout:
    return Layout(*map(int, form.split(",")))  # type: ignore[arg-type]


@torch.library.custom_op("platform_plugins::triton_gemm", mutates_args=())
def gemm(
    x: Tensor,
    data: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    form: str,
    out_features: int,
    out_dtype: torch.dtype,
    bias: Tensor | None,
    expert_ids: Tensor | None,
) -> Tensor:
    allocate = x.new_empty if expert_ids is None else x.new_zeros
    out = allocate((len(x), out_features), dtype=out_dtype)
    if not len(x):
        return out
    if form not in ENCODINGS:
        routes = None if expert_ids is None else launch.route(expert_ids, len(data))
        launch.multiply(x, data, _layout(form), out, bias, routes)
        return out
    weight = PackedWeight(ENCODINGS[form], data, scales, zeros)
    if expert_ids is None:
        unfused.multiply(x, weight, out, bias)
    else:
        unfused.multiply_experts(x, weight, out, expert_ids)
    return out


@torch.library.custom_op("platform_plugins::triton_lookup", mutates_args=())
def lookup(
    token_ids: Tensor,
    data: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    form: str,
    out_features: int,
    in_features: int,
    dtype: torch.dtype,
) -> Tensor:
    out = data.new_empty((len(token_ids), in_features), dtype=dtype)
    if not len(token_ids):
        return out
    if form in ENCODINGS:
        unfused.lookup(
            token_ids, PackedWeight(ENCODINGS[form], data, scales, zeros), out
        )
    else:
        launch.lookup(token_ids, data, _layout(form), out_features, out)
    return out


@gemm.register_fake
def _(x: Tensor, *args: Any) -> Tensor:
    *_, out_features, out_dtype, _bias, _expert_ids = args
    return x.new_empty((x.shape[0], out_features), dtype=out_dtype)


@lookup.register_fake
def _(token_ids: Tensor, data: Tensor, *args: Any) -> Tensor:
    *_, in_features, dtype = args
    return data.new_empty((token_ids.shape[0], in_features), dtype=dtype)
