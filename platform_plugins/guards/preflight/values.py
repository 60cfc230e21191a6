"""Finds loaded weights that are out of range, or zero where nothing can be."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from platform_plugins.guards.shared.held_model import language_model
from platform_plugins.guards.shared.tracing import TOO_LARGE, epsilon_name
from platform_plugins.kernels.maxima import reductions_show_nan
from platform_plugins.quantization.layers.matmul import PackedMatmul

if TYPE_CHECKING:
    from vllm.config import ModelConfig

_FINAL_NORMS = {
    "norm",
    "norm_f",
    "ln_f",
    "final_norm",
    "final_layernorm",
    "final_layer_norm",
}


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


def unfit_parameters(model: torch.nn.Module) -> list[str]:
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
            or leaf in ("bias", "w13_bias", "w2_bias")
            or epsilon_name(module)
        )
    }
    return [name for name, ends in found.items() if not fits(name, ends)]


def fits(name: str, ends: torch.Tensor) -> bool:
    limit = TOO_LARGE if name.endswith((".weight", ".bias")) else torch.inf
    return all(abs(end) < limit for end in ends.tolist())


def zero_ends(model: Any, model_config: ModelConfig) -> Iterator[str]:
    """Call it once the layers can run."""
    for name in _zero_final_norms(model, language_model(model), model_config.dtype):
        yield f"the final norm, {name}.weight, is all zero"
    for name, head in model.named_modules():
        is_used = (
            isinstance(head, ParallelLMHead) and model_config.runner_type != "pooling"
        )
        if is_used and _is_zero(head, model_config.dtype):
            yield f"the output head, {name}.weight, is all zero"


def faults_while_serving(model: Any, model_config: ModelConfig) -> Iterator[str]:
    """By now, kernels hold the weights in layouts of their own."""
    dtype = model_config.dtype
    broken = non_finite_packed_layers(model, dtype)
    for name, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        if getattr(method, "is_half_loaded", False):
            yield f"{name} got new values for only some of its parts"
        elif isinstance(layer, LinearBase) and hasattr(layer, "cpu_linear"):
            x = torch.full((1, layer.input_size_per_partition), 2.0**-14, dtype=dtype)
            if not layer.quant_method.apply(layer, x).isfinite().all():
                broken.append(name)
    is_plain = model_config.quantization is None
    broken += [n for n in unfit_parameters(model) if is_plain or "scale" not in n]
    yield from (f"{name} holds values that are not finite" for name in broken)
    yield from zero_ends(model, model_config)


def computed_tables(model: Any) -> dict[str, tuple[Any, str, torch.Tensor]]:
    """Buffers that no checkpoint refills, such as rotary tables, with host copies."""
    modules = dict(model.named_modules())
    packed = {
        m for p in modules.values() if isinstance(p, PackedMatmul) for m in p.modules()
    }
    return {
        f"{name}.{leaf}": (module, leaf, table.to("cpu", copy=True))
        for name, module in modules.items()
        for leaf, table in module.named_buffers(recurse=False)
        if module not in packed
        and re.search("cos|sin|freq|slope|normalizer|embed_scale", leaf)
        and can_overflow(table)
        and not is_lost(table)
    }


def is_lost(table: torch.Tensor) -> bool:
    ends = bounds(table)
    return not (ends.any() and ends.isfinite().all())


def _zero_final_norms(model: Any, language: Any, dtype: torch.dtype) -> Iterator[str]:
    """The norm after a stack of blocks, if it gives the same for every input."""
    stacks = set(language.modules())
    for prefix, stack in model.named_modules():
        children = dict(stack.named_children())
        norms = [name for name, child in children.items() if epsilon_name(child)]
        has_blocks = any(isinstance(c, torch.nn.ModuleList) for c in children.values())
        if stack not in stacks or not has_blocks:
            continue
        for name in _FINAL_NORMS.intersection(norms):
            weight = getattr(children[name], "weight", None)
            if weight is None or weight.any():
                continue
            # Gemma's multiplies by one more than its weight.
            x = torch.eye(2, len(weight), dtype=dtype).to(weight.device)
            if torch.equal(*children[name](x)):
                yield f"{prefix}.{name}".lstrip(".")


def non_finite_packed_layers(model: torch.nn.Module, dtype: torch.dtype) -> list[str]:
    """Our kernels hide their scales, but one bad scale shows in any product."""
    names = []
    for name, module in model.named_modules():
        if not isinstance(module, PackedMatmul):
            continue
        for part in module.parts:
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


def _is_zero(head: Any, dtype: torch.dtype) -> bool:
    if not head.shard_indices.num_org_elements:  # this rank has only padding
        return False
    device = next(head.parameters()).device
    x = torch.randn(1, head.embedding_dim, generator=torch.Generator().manual_seed(0))
    return not head.quant_method.apply(head, x.to(device, dtype)).any()
