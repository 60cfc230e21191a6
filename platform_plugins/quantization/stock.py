"""Decides whether one of vLLM's own kernels serves a quantized layer, or ours does.

vLLM's keeps every layer that it can serve. Ours take what it refuses or would misread,
and what the user's options ask for.
"""

from collections.abc import Callable, Sequence
from functools import partial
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
from platform_plugins.quantization.formats.base import CheckpointError, WeightFormat
from platform_plugins.quantization.formats.integers import IntegerFormat
from platform_plugins.quantization.formats.small_floats import SmallFloatFormat
from platform_plugins.quantization.layers.embedding import PackedEmbeddingMethod
from platform_plugins.quantization.layers.experts import (
    DOWN,
    GATE,
    UP,
    PackedExpertsMethod,
    unsupported_features,
)
from platform_plugins.quantization.layers.linear import PackedLinearMethod
from platform_plugins.quantization.ranking import ranking_experts
from platform_plugins.refusals import refuse

Format = IntegerFormat | SmallFloatFormat
# How vLLM says that it has no kernel for a layer. Their subclasses mean other things.
_REFUSALS = (ValueError, NotImplementedError, RuntimeError)


def choose_method(
    layer: Any,
    formats: Sequence[WeightFormat],
    vllms_method: Callable[[], Any],
    takes_float32: bool = False,
) -> Any:
    """For a layer in a format that both read. `formats` is as for `packed_method`."""
    weight_format = next(f for f in formats if isinstance(f, Format))
    ours = partial(packed_method, layer, formats)
    if why := _why_ours(layer, weight_format, takes_float32):
        return ours(why)
    can_stand_in = layer.can_be_packed = _can_stand_in(layer, weight_format)
    try:
        method = vllms_method()
    except _REFUSALS as refusal:
        if not (can_stand_in and type(refusal) in _REFUSALS):
            raise
        return ours(_why_refused(refusal))
    if isinstance(layer, RoutedExperts):
        return _with_fp32_sums(method, weight_format, vllms_method)
    if can_stand_in and method is not None:
        _stand_by(method, ours)
    return method


def wants_fp32_sums() -> bool:
    reductions = host().reductions(get_current_vllm_config())
    return "gemm" in reductions and not vllm.envs.VLLM_BATCH_INVARIANT


def demands_fp32_sums() -> bool:
    """Only for a user who names `gemm` do ours replace a kernel that could serve."""
    asked = host().reductions(get_current_vllm_config()).asked
    return "gemm" in asked and wants_fp32_sums()


def stock_sums_in_fp32(layer: LinearBase, weight_format: IntegerFormat) -> bool:
    """Whether vLLM has an integer kernel for the layer, not known to sum in 16 bits."""
    try:
        kernel = choose_mp_linear_kernel(_describe_layer(layer, weight_format))
    except ValueError:
        return False
    return host().sums_in_fp32(kernel.__name__) is not False


def _why_ours(layer: Any, weight_format: Format, takes_float32: bool) -> str | None:
    config = get_current_vllm_config()
    if not host().has_stock_gemms:
        return "vLLM has no kernels for this hardware"
    our_kernels = [kernel.name for kernel in host().hardware().quantized_gemms]
    if options_of(config).gemm_kernel in our_kernels:
        return "--gemm-kernel asks for ours"
    lacks_float32 = config.model_config.dtype == torch.float32 and not takes_float32
    if lacks_float32 and _ours_can_load(layer):
        return "vLLM's kernels do not take float32"
    if isinstance(layer, VocabParallelEmbedding):  # which has no sizes yet
        wants_float32 = "logits" in host().reductions(config)
        return "vLLM's kernels give no float32 logits" if wants_float32 else None
    if not (demands_fp32_sums() and _can_stand_in(layer, weight_format)):
        return None
    if isinstance(weight_format, SmallFloatFormat):
        is_narrow = host().has_only_narrow_floats(weight_format.encoding.name)
    elif isinstance(layer, RoutedExperts):
        is_narrow = host().has_only_narrow_experts(weight_format.group_size)
    else:
        is_narrow = not stock_sums_in_fp32(layer, weight_format)
    return "none of vLLM's kernels for them sums in fp32" if is_narrow else None


def _ours_can_load(layer: Any) -> bool:
    """They take no dummy weights, and no adapters on experts."""
    config = get_current_vllm_config()
    has_adapters = config.lora_config and isinstance(layer, RoutedExperts)
    return config.load_config.load_format != "dummy" and not has_adapters


def _can_stand_in(layer: Any, weight_format: Format) -> bool:
    """If not, vLLM's own error stands. A backend that the user named must be used."""
    kernels = get_current_vllm_config().kernel_config
    if isinstance(layer, RoutedExperts):
        return kernels.moe_backend == "auto" and not unsupported_features(layer)
    return kernels.linear_backend == "auto" or isinstance(weight_format, IntegerFormat)


def _stand_by(method: Any, ours: Callable[[str], Any]) -> None:
    """A linear method looks for its kernel only as it creates the layer's weights."""

    def create_weights(layer: Any, *args: Any, **kwargs: Any) -> None:
        del method.create_weights
        before = _parameter_names(layer)
        try:
            method.create_weights(layer, *args, **kwargs)
        except _REFUSALS as refusal:
            is_requantized = layer.quant_method is not method
            # Here a plain RuntimeError would be torch's.
            if is_requantized or type(refusal) not in _REFUSALS[:2]:
                raise
            for name in _parameter_names(layer) - before:
                delattr(layer, name)
            vars(layer).pop("scheme", None)  # where compressed-tensors keeps its own
            layer.quant_method = ours(_why_refused(refusal))
            layer.quant_method.create_weights(layer, *args, **kwargs)

    method.create_weights = create_weights


def _parameter_names(layer: torch.nn.Module) -> set[str]:
    parameters = layer.named_parameters(recurse=False, remove_duplicate=False)
    return {name for name, _ in parameters}


def _why_refused(refusal: Exception) -> str:
    first_sentence = str(refusal).partition(". ")[0].rstrip(".")
    return f"vLLM refuses them ({first_sentence})"


def _with_fp32_sums(
    method: Any, weight_format: Format, vllms_method: Callable[[], Any]
) -> Any:
    """Asks vLLM again for experts whose first kernel sums in 16 bits."""
    first = getattr(getattr(method, "experts_cls", None), "__name__", "")
    if not (wants_fp32_sums() and host().chip().is_narrow(first)):
        return method
    if host().keeps_experts_kernel(first, weight_format):
        return method
    with ranking_experts():
        return vllms_method()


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
        error = CheckpointError(
            f"Cannot serve {prefix}: vLLM cannot reorder the rows of a packed {name}. "
            "Use a checkpoint that leaves attention unquantized."
        )
        refuse(error, vllm_accepts=host().has_stock_gemms)


def unquantized_method(layer: Any) -> Any:
    """vLLM supplies its own for any other kind of layer when given None."""
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def _describe_layer(layer: Any, weight_format: IntegerFormat) -> MPLinearLayerConfig:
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
