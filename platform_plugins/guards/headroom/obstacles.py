"""The settings and models that headroom leaves alone, wholly or in part."""

from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from platform_plugins.attention.hybrid import has_gated_delta_layers
from platform_plugins.guards.headroom import calibration
from platform_plugins.guards.headroom.structure import STREAM


def why_skipped(vllm_config: VllmConfig) -> str | None:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    load_format = str(vllm_config.load_config.load_format)
    offload = vllm_config.offload_config
    reasons = {
        "the worker has only an encoder": vllm_config.is_mm_encoder_only,
        "the weights are dummies": load_format == "dummy",
        "the weights are shared with other processes": "ipc" in load_format,
        "the weights are offloaded": (
            offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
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
    if model.use_mla or (has_state and not has_gated_delta_layers(model)):
        return "it does not recognise MLA, or this kind of state-space layer"
    if vllm_config.parallel_config.pipeline_parallel_size > 1:
        return None  # what follows could differ between stages, which have to agree
    for layer in vllm_config.compilation_config.static_forward_context.values():
        if calibration.is_gated_delta(layer):
            continue
        if isinstance(layer, AttentionLayerBase) and (
            not isinstance(layer, Attention) or layer.kv_sharing_target_layer_name
        ):
            return f"it does not recognise this model's {type(layer).__name__}"
    return None


def barred_sites(vllm_config: VllmConfig) -> dict[str, str]:
    barred = {}
    speculation = vllm_config.speculative_config
    if speculation is not None and speculation.uses_target_hidden_states:
        barred[STREAM] = "the draft model reads it"
    model = vllm_config.model_config
    if model.supports_multimodal_inputs and _has_deepstack(model.hf_config.to_dict()):
        barred[STREAM] = "image features join it between the layers"
    if vllm_config.lora_config is not None:
        barred["inner"] = "LoRA adapters add to the experts' projections"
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
