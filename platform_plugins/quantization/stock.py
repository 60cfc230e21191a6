"""Decides whether one of vLLM's own kernels serves a quantized layer, or ours does.

vLLM's keeps the layer whenever it can read the format and sums in fp32.
"""

from collections.abc import Sequence
from typing import Any

import torch
import vllm.envs
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.model_executor.kernels.linear import (
    MPLinearLayerConfig,
    choose_mp_linear_kernel,
)
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.scalar_type import scalar_types

from platform_plugins.host import host
from platform_plugins.kernel_choice import log_choice
from platform_plugins.options import options_of
from platform_plugins.quantization.embedding import PackedEmbeddingMethod
from platform_plugins.quantization.experts import (
    DOWN,
    GATE,
    UP,
    PackedExpertsMethod,
    unsupported_features,
)
from platform_plugins.quantization.format import CheckpointError, WeightFormat
from platform_plugins.quantization.integers import IntegerFormat
from platform_plugins.quantization.linear import PackedLinearMethod
from platform_plugins.quantization.small_floats import SmallFloatFormat


def closing_holes() -> bool:
    """False where the user wants vLLM's choice as it is, 16-bit sums and all."""
    reductions = host().reductions(get_current_vllm_config())
    return "gemm" in reductions and not vllm.envs.VLLM_BATCH_INVARIANT


def asks_for_ours() -> bool:
    requested = options_of(get_current_vllm_config()).gemm_kernel
    return requested in [kernel.name for kernel in host().hardware().quantized_gemms]


def why_not_stock(
    layer: Any, weight_format: IntegerFormat | SmallFloatFormat
) -> str | None:
    config = get_current_vllm_config()
    if not host().has_stock_gemms:
        return "vLLM has no kernels for this hardware"
    if asks_for_ours():
        return "--gemm-kernel asks for ours"
    if config.model_config.dtype == torch.float32:
        return "vLLM's kernels do not take float32"
    is_head = isinstance(layer, VocabParallelEmbedding)
    if is_head and "logits" in host().reductions(config):
        return "vLLM's kernels give no float32 logits"
    if isinstance(weight_format, SmallFloatFormat):
        # What our experts lack, or a flag asks for, may work in vLLM's emulation.
        kernels = config.kernel_config
        if isinstance(layer, RoutedExperts):
            is_vllms = unsupported_features(layer) or kernels.moe_backend != "auto"
        else:
            is_vllms = kernels.linear_backend != "auto"
        name = weight_format.encoding.name
        return None if is_vllms else host().why_not_stock_floats(name)
    if is_head or not closing_holes():  # a head has no sizes yet
        return None
    if isinstance(layer, RoutedExperts):
        return host().why_not_stock_experts(weight_format.group_size)
    try:
        kernel = choose_mp_linear_kernel(describe_layer(layer, weight_format)).__name__
    except ValueError:
        return "none of vLLM's kernels takes this shape"
    if host().chip().is_narrow(kernel):
        return f"{kernel} sums in 16 bits here"
    log_choice(
        f"int{weight_format.bits} weights",
        kernel,
        "vLLM's best with no known 16-bit sums",
    )
    return None


def packed_method(layer: Any, formats: Sequence[WeightFormat], why: str) -> Any:
    """Our method for the layer. `formats` has one entry, or one for each shard."""
    log_choice("quantized layers", "our kernels", why)
    if isinstance(formats[0], SmallFloatFormat):
        log_choice("their activations", "the model's dtype", "we quantize only weights")
    if isinstance(layer, RoutedExperts):
        each = list(formats) * (3 // len(formats))
        by_shard = dict(zip((GATE, UP, DOWN), each, strict=True))
        return PackedExpertsMethod(by_shard, layer.moe_config)
    if isinstance(layer, VocabParallelEmbedding):
        return PackedEmbeddingMethod(formats[0])
    return PackedLinearMethod(formats)


def refuse_reordered(prefix: str) -> None:
    """vLLM reorders these layers' rows as it loads, but not where words pack them."""
    config = get_current_vllm_config_or_none()
    if config is None or config.model_config is None or "vision" in prefix:
        return
    layers = {"bloom": "query_key_value", "llama4_text": "qkv_proj"}
    name = layers.get(config.model_config.hf_text_config.model_type)
    if name and prefix.endswith(name):
        raise CheckpointError(
            f"Cannot serve {prefix}: vLLM cannot reorder the rows of a packed {name}. "
            "Use a checkpoint that leaves attention unquantized."
        )


def unquantized_method(layer: Any) -> Any:
    """vLLM supplies its own for any other kind of layer when given None."""
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def describe_layer(layer: Any, weight_format: IntegerFormat) -> MPLinearLayerConfig:
    types = {
        (4, True): scalar_types.uint4b8,
        (4, False): scalar_types.uint4,
        (8, True): scalar_types.uint8b128,
        (8, False): scalar_types.uint8,
    }
    return MPLinearLayerConfig(
        full_weight_shape=(layer.input_size, layer.output_size),
        partition_weight_shape=(
            getattr(layer, "input_size_per_partition", layer.input_size),
            getattr(layer, "output_size_per_partition", layer.output_size),
        ),
        weight_type=types[weight_format.bits, weight_format.symmetric],
        act_type=layer.params_dtype,
        group_size=weight_format.group_size,
        zero_points=not weight_format.symmetric,
    )
