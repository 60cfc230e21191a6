"""Registers AWQ, GPTQ and compressed-tensors with vLLM."""

from functools import cache
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.transformers_utils import config as hf_configs
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_bytes

from platform_plugins.quantization.files import refuse_damaged_files
from platform_plugins.quantization.settings import (
    SETTINGS_FILES,
    normalize,
    parse_settings,
)

_AWQ = ("awq", "auto_awq", "awq_marlin")
_GPTQ = ("gptq", "auto_gptq", "gptq_marlin")
METHODS = (*_AWQ, *_GPTQ, "compressed-tensors")


def read_settings_with_configs() -> None:
    # The public register_config_parser does the same, with a warning in every process.
    hf_configs._CONFIG_FORMAT_TO_CONFIG_PARSER["hf"] = SettingsParser


class SettingsParser(hf_configs.HFConfigParser):
    """Finds a checkpoint's quantization settings, wherever its writer left them."""

    def parse(
        self,
        model: str | Path,
        trust_remote_code: bool,
        revision: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[dict[str, Any], Any]:
        fields, config = super().parse(
            model, trust_remote_code, revision, *args, **kwargs
        )
        if settings := fields.get("quantization_config"):
            fields["quantization_config"] = (
                normalize(settings, "config.json") or settings
            )
        elif settings := _settings_beside(model, revision):
            fields["quantization_config"] = settings
        if settings or (fields.get("text_config") or {}).get("quantization_config"):
            refuse_damaged_files(Path(model))
            register_formats()  # only now, since importing them takes seconds
        return fields, config


def _settings_beside(model: str | Path, revision: str | None) -> dict[str, Any] | None:
    for name in SETTINGS_FILES:
        if file_or_path_exists(model, name, revision):
            data = get_hf_file_bytes(name, model, revision)
            return normalize(parse_settings(data, name), name)
    return None


@cache
def register_formats() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from platform_plugins.quantization.awq import AwqConfig
    from platform_plugins.quantization.compressed import CompressedConfig
    from platform_plugins.quantization.gptq import GptqConfig

    for name in _AWQ:
        register_quantization_config(name)(AwqConfig)
    for name in _GPTQ:
        register_quantization_config(name)(GptqConfig)
    register_quantization_config("compressed-tensors")(CompressedConfig)


@cache
def widen_packed_heads() -> None:
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    from platform_plugins.quantization.embedding import PackedLogitsProcessor

    LogitsProcessor.register_oot(PackedLogitsProcessor)


@cache
def register_float_experts() -> None:
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
        UnquantizedFusedMoEMethod,
    )

    from platform_plugins.quantization.experts import FloatExpertsMethod

    UnquantizedFusedMoEMethod.register_oot(FloatExpertsMethod)


def require_every_tensor(vllm_config: VllmConfig) -> None:
    """vLLM checks for tensors that never arrived only in unquantized models."""
    load = vllm_config.load_config
    quantized = vllm_config.model_config.quantization in METHODS
    if quantized and load.load_format in ("auto", "hf", "safetensors"):
        extra = load.model_loader_extra_config
        load.model_loader_extra_config = {"enable_weights_track": True, **extra}
