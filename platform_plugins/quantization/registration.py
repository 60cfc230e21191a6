"""Registers our formats with vLLM. As a guest, only those that the host lacks."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.transformers_utils import config as hf_configs
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_bytes

from platform_plugins import reliance
from platform_plugins.host import host
from platform_plugins.quantization import gguf
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.files import mlx_tensors, refuse_damaged_files
from platform_plugins.quantization.formats.settings import (
    SETTINGS_FILES,
    parse_settings,
    respell,
)
from platform_plugins.quantization.gguf.registration import (
    prepare_gguf_worker,
    register_gguf,
)
from platform_plugins.refusals import refuse

_CONFIGS = {
    **dict.fromkeys(("awq", "auto_awq", "awq_marlin"), "awq:AwqConfig"),
    **dict.fromkeys(("gptq", "auto_gptq", "gptq_marlin"), "gptq:GptqConfig"),
    "compressed-tensors": "compressed:CompressedConfig",
    "fp8": "fp8:Fp8Config",
    "modelopt_fp4": "nvfp4:ModelOptConfig",
    "gpt_oss_mxfp4": "gpt_oss:GptOssConfig",
    "inc": "auto_round:AutoRoundConfig",
}
METHODS = tuple(_CONFIGS)
taken: list[str] = []
"""The methods that we serve in this process."""


def register() -> bool:
    supported = current_platform.supported_quantization  # empty for all of vLLM's
    for family in map(_family, set(_CONFIGS.values())):
        if host().is_ours or (supported and not set(family) & set(supported)):
            taken.extend(family)
    if taken:
        hf_configs._CONFIG_FORMAT_TO_CONFIG_PARSER["hf"] = SettingsParser
    if host().is_ours or not find_spec("vllm_gguf_plugin"):
        register_gguf()
        taken.append(gguf.METHOD)
    if supported and not host().is_ours:
        supported.extend(taken)
    return True


def _family(config: str) -> list[str]:
    return [name for name in METHODS if _CONFIGS[name] == config]


def prepare_worker(vllm_config: VllmConfig) -> None:
    reliance.start("loading", f"{__package__}.loading:patch_loading")
    prepare_gguf_worker(vllm_config)
    if vllm_config.model_config.hf_config.model_type == "gpt_oss":
        reliance.start("gpt-oss", f"{__package__}.formats.gpt_oss:patch_loading")
    if vllm_config.quant_config or vllm_config.speculative_config:  # a draft may be
        register_formats()
    # vLLM checks for tensors that never arrived only in unquantized models.
    load, method = vllm_config.load_config, vllm_config.model_config.quantization
    if (
        method in taken
        and not host().has_stock_gemms
        and load.load_format in ("auto", "hf", "safetensors")
    ):
        extra = load.model_loader_extra_config
        load.model_loader_extra_config = {"enable_weights_track": True, **extra}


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
        settings = fields.get("quantization_config")
        if settings and "quantization" in fields:  # MLX writes both, and no method
            tensors = hf_configs.get_safetensors_params_metadata(
                str(model), revision=revision
            )
            if fault := mlx_tensors(tensors):
                raise CheckpointError(f"Cannot load {model}: {fault}.")
        try:
            if settings:
                settings = respell(settings, "config.json") or settings
            else:
                settings = _settings_beside(model, revision)
        except CheckpointError as error:
            refuse(error, vllm_accepts=host().has_stock_gemms)
        if settings:
            fields["quantization_config"] = settings
        if (
            settings
            or (fields.get("text_config") or {}).get("quantization_config")
            or file_or_path_exists(model, "hf_quant_config.json", revision)
        ):
            refuse_damaged_files(Path(model))
            register_formats()  # only now, since importing them takes seconds
        return fields, config


def _settings_beside(model: str | Path, revision: str | None) -> dict[str, Any] | None:
    for name in SETTINGS_FILES:
        if file_or_path_exists(model, name, revision):
            data = get_hf_file_bytes(name, model, revision)
            return respell(parse_settings(data, name), name)
    return None


@cache
def register_formats() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    for name in _CONFIGS.keys() & taken:
        register_quantization_config(name)(
            resolve_name(f"{__package__}.formats.{_CONFIGS[name]}")
        )


@cache
def widen_packed_heads() -> None:
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    from platform_plugins.quantization.layers.embedding import PackedLogitsProcessor

    LogitsProcessor.register_oot(PackedLogitsProcessor)


@cache
def register_float_experts() -> None:
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
        UnquantizedFusedMoEMethod,
    )

    from platform_plugins.quantization.layers.experts import FloatExpertsMethod

    UnquantizedFusedMoEMethod.register_oot(FloatExpertsMethod)
