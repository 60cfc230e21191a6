"""Transformers' model for a served one, with no weights in memory."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from platform_plugins.quantization.formats.settings import (
    SETTINGS_FILES,
    parse_settings,
    respell,
)
from platform_plugins.quantization.gguf.reference import is_gguf
from platform_plugins.reference import Unavailable, formats
from platform_plugins.reference.checkpoint import (
    WEIGHT_FILES,
    Checkpoint,
    FolderCheckpoint,
    GgufCheckpoint,
)
from platform_plugins.reference.weights import Weights

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# vLLM's window is one token wider than Transformers', as it was in Cohere's training.
_WIDER_WINDOW = ("cohere2", "cohere2_moe")


@dataclass(frozen=True)
class Reference:
    model: Any
    layers: list[torch.nn.Module]
    weights: Weights


def open_checkpoint(config: VllmConfig) -> Checkpoint:
    served = config.model_config
    if is_gguf(served.model_weights):
        return GgufCheckpoint(Path(served.model_weights), served.hf_config)
    folder = _weights_folder(config)
    return FolderCheckpoint(folder, quantization_settings(served, folder))


def quantization_settings(served: ModelConfig, folder: Path) -> dict[str, Any]:
    settings = getattr(served.hf_config, "quantization_config", None) or getattr(
        served.hf_text_config, "quantization_config", None
    )
    for name in SETTINGS_FILES:
        if not settings and (folder / name).is_file():
            settings = parse_settings((folder / name).read_bytes(), name)
    settings = dict(settings or {})
    return respell(settings, "the quantization settings") or settings


def build(served: ModelConfig, checkpoint: Checkpoint) -> Reference:
    _check_format(checkpoint)
    if served.is_encoder_decoder or served.is_diffusion:
        raise Unavailable("the model does not read text alone")
    config = _config(served)
    names = config.architectures or served.architectures
    model_class = getattr(transformers, names[0], None)
    if model_class is None:
        raise Unavailable(f"Transformers lacks {names[0]}")
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=torch.float32, **eager).eval()
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    model.initialize_weights()  # which computes the buffers, such as RoPE's frequencies
    layers = _layers(model, config.get_text_config().num_hidden_layers)
    return Reference(model, layers, Weights(model, checkpoint))


def _check_format(checkpoint: Checkpoint) -> None:
    settings = checkpoint.settings
    method = settings.get("quant_method")
    if settings and not str(method).startswith(formats.METHODS):
        raise Unavailable(f"it cannot read the format {method}")
    if settings.get("transform_config") or settings.get("sparsity_config"):
        raise Unavailable("it cannot read rotated or sparse weights")


def _config(served: ModelConfig) -> Any:
    """Read anew by Transformers' own class, since vLLM's reading may be at fault."""
    kind = served.hf_config.model_type
    if kind not in CONFIG_MAPPING_NAMES:
        raise Unavailable(f"Transformers lacks the architecture {kind}")
    config_class = getattr(transformers, CONFIG_MAPPING_NAMES[kind])
    if served.hf_overrides:
        fields = served.hf_config.to_dict()
    else:
        path = served.hf_config_path or served.model
        fields, _ = config_class.get_config_dict(
            path, revision=served.revision, local_files_only=True
        )
    if not fields:
        raise Unavailable("the model has no config.json")
    fields.pop("quantization_config", None)
    config = config_class.from_dict(fields)
    _follow_vllm(config.get_text_config(), served)
    return config


def _follow_vllm(config: Any, served: ModelConfig) -> None:
    """Where it means to differ."""
    rope = getattr(config, "rope_parameters", None) or {}
    if "dynamic" in formats.settings_named("rope_type", rope):
        raise Unavailable("dynamic RoPE depends on lengths other than the request's")
    if served.using_transformers_backend():
        return
    if config.model_type == "mistral" and rope.get("partial_rotary_factor", 1) < 1:
        raise Unavailable("Transformers' Mistral cannot rotate a part of each head")
    if config.model_type in _WIDER_WINDOW and config.sliding_window:
        config.sliding_window += 1
    # vLLM chooses these frequencies once, and Transformers for each call's length.
    original = rope.get("original_max_position_embeddings") or 0
    if "long_factor" in rope and served.max_model_len > original:
        rope["short_factor"] = rope["long_factor"]


def _layers(model: Any, count: int) -> list[torch.nn.Module]:
    language = model.get_decoder()
    for module in (*language.modules(), *model.modules()):
        if isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return list(module)
    raise Unavailable("Transformers' model has no list of layers")


def _weights_folder(config: VllmConfig) -> Path:
    served, cache = config.model_config, config.load_config.download_dir
    if Path(served.model).is_dir():
        return Path(served.model)
    for name in WEIGHT_FILES:
        path = try_to_load_from_cache(served.model, name, cache, served.revision)
        if isinstance(path, str):
            return Path(path).parent
    raise Unavailable("it finds no safetensors or PyTorch files of this model")
