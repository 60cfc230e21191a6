"""Turns a quantized-matmul case into tensors, and computes the answer in float64."""

from dataclasses import dataclass, replace

import torch

from platform_plugins.kernels.conformance.gemm_cases import Case
from platform_plugins.kernels.quantized.dequantize import dequantize
from platform_plugins.kernels.quantized.samples import random_weight
from platform_plugins.kernels.quantized.weight import INT4, PackedWeight


@dataclass(frozen=True)
class Inputs:
    x: torch.Tensor
    ids: torch.Tensor
    """Each row's expert, or the token to look up."""
    bias: torch.Tensor | None


def build_weight(case: Case) -> PackedWeight:
    if case.values == "3200":
        data = torch.full((case.out_features, case.in_features // 2), 0x88).byte()
        data[:, 0], data[:, 16] = 0x8A, 0x86  # +2 in column 0, and -2 in column 32
        scales = torch.ones(case.out_features, case.in_features // 128).half()
        return PackedWeight(INT4, data, scales, torch.full(scales.shape, 8).byte())
    copies = 2 if "cancelling" in case.values else 1
    weight = random_weight(
        case.encoding,
        case.out_features,
        case.in_features // copies,
        seed=0,
        group_size=case.group_size,
        symmetric=case.symmetric,
        num_experts=case.num_experts,
        scale_dtype=case.scale_dtype,
    )
    data = weight.data.tile(copies)
    per_group = [
        t if t is None else t.tile(copies) for t in (weight.scales, weight.zeros)
    ]
    return replace(weight, data=data, scales=per_group[0], zeros=per_group[1])


def build_inputs(
    case: Case, dtype: torch.dtype, device: torch.device, seed: int = 0
) -> Inputs:
    random = torch.Generator().manual_seed(seed)
    # As in a model, x is a slice of something wider, which must not be read.
    wider = torch.full((case.num_tokens + 1, case.in_features + 16), torch.nan)
    wider[:-1, :-16] = _draw(case, random)
    count = case.num_experts or case.out_features
    ids = torch.randint(count, (case.num_tokens,), generator=random)
    ids[-1:] = count - 1
    if case.num_experts:
        ids[2::7] = -1
    bias = torch.randn(case.out_features, generator=torch.Generator().manual_seed(0))
    return Inputs(
        wider.to(dtype).to(device)[:-1, :-16],
        (ids if case.lookup else ids.int()).to(device),
        bias.to(dtype).to(device) if case.bias else None,
    )


def reference(case: Case, weight: PackedWeight, inputs: Inputs) -> torch.Tensor:
    x, ids = inputs.x.cpu().double(), inputs.ids.cpu()
    if case.lookup:
        return dequantize(weight).double()[ids]
    if case.num_experts:
        expected = x.new_zeros(case.num_tokens, case.out_features)
        for index in range(case.num_experts):
            matrix = dequantize(weight.expert(index)).double()
            expected[ids == index] = x[ids == index] @ matrix.T
        return expected
    expected = x @ dequantize(weight).double().T
    return expected if inputs.bias is None else expected + inputs.bias.cpu()


def _draw(case: Case, random: torch.Generator) -> torch.Tensor:
    shape = (case.num_tokens, case.in_features)
    x = torch.randn(shape, generator=random, dtype=torch.float32)
    first, second = x.tensor_split(2, dim=1)
    if case.values == "large":
        return x.sign() * 65_000 - x * 1_000
    if case.values == "cancelling":
        return torch.cat((16 * first, second - 16 * first), dim=1)
    if case.values == "large cancelling":
        return torch.cat(
            (first.sign() * 65_000, first.sign() * -58_000 + second * 999), 1
        )
    if case.values == "3200":
        x.zero_()
        x[:, 0], x[:, 32] = 40_000, 38_400
    elif case.values == "nan":
        x[1, -1] = x[-1, 0] = torch.nan
    return x
