"""The settings and models that headroom leaves alone, wholly or in part."""

from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from platform_plugins.attention.hybrid import has_gated_delta_layers
from platform_plugins.guards.headroom import calibration
from platform_plugins.guards.shared.sites import STREAM, Structure
from platform_plugins.guards.shared.tracing import ATTENTIONS, Kind


def why_skipped(vllm_config: VllmConfig) -> str | None:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    load_format = str(vllm_config.load_config.load_format)
    reasons = {
        "the worker has only an encoder": vllm_config.is_mm_encoder_only,
        "the weights are dummies": load_format == "dummy",
        "the weights are shared with other processes": "ipc" in load_format,
        "--kv-sharing-fast-prefill runs some layers on only some tokens": (
            vllm_config.cache_config.kv_sharing_fast_prefill
        ),
        "a KV connector shares the cache": vllm_config.kv_transfer_config,
        "it cannot calibrate under context or data-parallel experts": (
            (parallel.data_parallel_size > 1 and model.is_moe)
            or parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1
        ),
    }
    reason = next((reason for reason, holds in reasons.items() if holds), None)
    return reason or why_unrecognised(vllm_config)


def why_unrecognised(vllm_config: VllmConfig) -> str | None:
    """Why the model cannot run outside one of vLLM's steps, if it cannot."""
    model = vllm_config.model_config
    if model.is_encoder_decoder or vllm_config.diffusion_config:
        return "it does not recognise this kind of model"
    has_state = model.is_hybrid or model.is_attention_free
    if has_state and not has_gated_delta_layers(model):
        return "it does not recognise this kind of state-space layer"
    if hasattr(model.hf_text_config, "index_topk"):
        return "it does not recognise sparse attention"
    if vllm_config.parallel_config.pipeline_parallel_size > 1:
        return None  # what follows could differ between stages, which have to agree
    for layer in vllm_config.compilation_config.static_forward_context.values():
        if calibration.is_gated_delta(layer):
            continue
        if isinstance(layer, AttentionLayerBase) and not isinstance(layer, ATTENTIONS):
            return f"it does not recognise this model's {type(layer).__name__}"
    return None


def is_offloaded(vllm_config: VllmConfig) -> bool:
    offload = vllm_config.offload_config
    return bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size)


def may_move_cache(vllm_config: VllmConfig) -> bool:
    """A quantized cache has a range of its own, and a shared one other readers."""
    layers = vllm_config.compilation_config.static_forward_context.values()
    return vllm_config.cache_config.cache_dtype in ("auto", "float16") and not any(
        getattr(layer, "kv_sharing_target_layer_name", None) for layer in layers
    )


def why_encoders_stay(vllm_config: VllmConfig) -> str | None:
    """Why they cannot run in float32, if they cannot."""
    lora, model = vllm_config.lora_config, vllm_config.model_config
    if lora is not None and lora.enable_tower_connector_lora:
        return "LoRA adapters add to its layers"
    is_split = vllm_config.parallel_config.tensor_parallel_size > 1
    if is_split and model.get_multimodal_config().mm_encoder_tp_mode == "data":
        return "--mm-encoder-tp-mode data gathers its results in float16"
    return None


def barred_sites(
    vllm_config: VllmConfig, structure: Structure, module: Any
) -> dict[str, str]:
    """Those that must stay as they are, each with the reason."""
    barred = {}
    speculation = vllm_config.speculative_config
    if speculation is not None and speculation.uses_target_hidden_states:
        barred[STREAM] = "the draft model reads it"
    model = vllm_config.model_config
    joins = model.supports_multimodal_inputs and _has_deepstack(
        model.hf_config.to_dict()
    )
    if joins and not hasattr(module, "_set_deepstack_input_embeds"):
        barred[STREAM] = "image features join it in a way that headroom does not know"
    # That offloader overwrites a layer's tensors before each use.
    is_prefetched = vllm_config.offload_config.prefetch.offload_group_size
    for layer, role in structure.items():
        sites = filter(None, (value.site for value in (*role.inputs, *role.outputs)))
        if layer.kind is Kind.EXPERTS and vllm_config.lora_config is not None:
            why = "LoRA adapters add to the experts' projections"
        elif is_prefetched and layer.kind is Kind.EXPERTS:
            why = "--offload-group-size lets nothing change the experts' weights"
        elif is_prefetched and getattr(layer.base, "bias", None) is not None:
            why = f"--offload-group-size lets nothing change the bias of {layer.name}"
        else:
            continue
        barred |= dict.fromkeys(sites, why)
    return barred


def _has_deepstack(config: dict[str, Any]) -> bool:
    """Qwen3.5 has the setting too, with no layers in it."""
    return any(
        _has_deepstack(value)
        if isinstance(value, dict)
        else "deepstack" in key and value
        for key, value in config.items()
        if isinstance(key, str)
    )
