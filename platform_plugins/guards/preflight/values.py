"""Finds loaded weights that are not finite, and an output head that is all zero."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from platform_plugins.guards.tracing import epsilon_name
from platform_plugins.kernels.maxima import reductions_show_nan
from platform_plugins.quantization.matmul import PackedMatmul


def bounds(tensor: torch.Tensor) -> torch.Tensor:
    """The least and the greatest value, or NaN. It makes no copy of the tensor."""
    if tensor.element_size() > 1:
        ends = torch.stack((tensor.amin(), tensor.amax())).float()
        if not reductions_show_nan(tensor):
            for piece in tensor.flatten().split(1 << 24):
                ends.masked_fill_(~piece.isfinite().all(), torch.nan)
        return ends
    # float8 has no reductions. The top code of each sign is its extreme, or NaN.
    signed, unsigned = tensor.view(torch.int8), tensor.view(torch.uint8)
    codes = [signed.amin(), signed.amax(), unsigned.amax().view(torch.int8)]
    return bounds(torch.stack(codes).cpu().view(tensor.dtype).float())


def can_overflow(tensor: torch.Tensor) -> bool:
    has_nan = tensor.is_floating_point() and tensor.dtype != torch.float4_e2m1fn_x2
    return has_nan and tensor.numel() > 0 and not tensor.is_meta


def non_finite_parameters(model: torch.nn.Module) -> list[str]:
    """Call it before the kernels repack them."""
    found = {
        f"{name}.{leaf}": bounds(parameter.data)
        for name, module in model.named_modules()
        for leaf, parameter in module.named_parameters(recurse=False)
        # Other parameters may hold -inf on purpose, as a mask or a disabled sink does.
        if can_overflow(parameter)
        and (
            "weight" in leaf
            or "scale" in leaf
            or leaf == "bias"
            or epsilon_name(module)
        )
    }
    return [name for name, ends in found.items() if not ends.isfinite().all()]


def non_finite_packed_layers(model: torch.nn.Module, dtype: torch.dtype) -> list[str]:
    """Our kernels hide their scales, but one bad scale shows in any product."""
    names = []
    for name, module in model.named_modules():
        for part in module.parts if isinstance(module, PackedMatmul) else ():
            count, device = part.num_experts, part.device
            x = torch.full((count or 1, part.gemm.in_features), 2.0**-14, dtype=dtype)
            if count:
                ids = torch.arange(count, device=device)
                product = part.gemm.forward_experts(x.to(device), ids)
            else:
                product = part.gemm(x.to(device))
            if not product.isfinite().all():
                names.append(name.rpartition(".")[0])
    return names


def zero_heads(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[str]:
    """Call it once the layers can run."""
    for name, head in model.named_modules():
        if isinstance(head, ParallelLMHead) and _is_zero(head, dtype):
            yield name


def _is_zero(head: Any, dtype: torch.dtype) -> bool:
    if not head.shard_indices.num_org_elements:  # this rank has only padding
        return False
    device = next(head.parameters()).device
    x = torch.randn(1, head.embedding_dim, generator=torch.Generator().manual_seed(0))
    return not head.quant_method.apply(head, x.to(device, dtype)).any()
