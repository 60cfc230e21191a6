"""Every key that the writers of each format put in their settings, and what it does.

A key is read, by vLLM or by us; or harmless, since it only tells how the weights were
made; or refused, since it changes the arithmetic and no kernel here follows it.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

from platform_plugins.log import get_logger
from platform_plugins.quantization.formats.settings import SETTINGS_FILES, respell

if TYPE_CHECKING:
    from vllm.config import ModelConfig

logger = get_logger(__name__)


@dataclass(frozen=True)
class Refused:
    why: str
    """With the cure."""
    applies_to: Callable[[Any], object] = bool
    """Of the key's value."""


@dataclass(frozen=True)
class KeyTable:
    read: str
    harmless: str
    refused: Mapping[str, Refused] = field(default_factory=dict)

    def __or__(self, other: KeyTable) -> KeyTable:
        return KeyTable(
            f"{self.read} {other.read}",
            f"{self.harmless} {other.harmless}",
            {**self.refused, **other.refused},
        )

    def knows(self, key: str) -> bool:
        return key in self.refused or key in f"{self.read} {self.harmless}".split()


def _rotates_online(spinquant: Any) -> bool:
    """SpinQuant's first two rotations can be folded into the weights."""
    first = spinquant.get("r1") and spinquant.get("online_r1_rotation", True)
    return bool(first or spinquant.get("r3") or spinquant.get("r4"))


_ROTATED = (
    "its weights are rotated, and vLLM does not rotate the activations to match. "
    "Use a checkpoint that was quantized without rotation"
)
_OTHER_LAYOUT = "its tensors are packed for another kernel. Use the plain checkpoint"

# auto-round also writes these beside each of the other formats' own.
AUTO_ROUND = KeyTable(
    read="""quant_method bits group_size sym data_type packing_format backend
    vllm_backend extra_config block_name_to_quantize to_quant_block_names act_bits
    act_data_type act_group_size act_sym act_dynamic activation_scheme fmt""",
    harmless="""provider version autoround_version amp batch_size iters lr minmax_lr
    nsamples seqlen dataset enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input gradient_accumulate_steps low_gpu_mem_usage quant_block_list
    regex_config scale_dtype supported_types rotation_configs super_bits
    super_group_size static_attention_dtype static_attention_granularity
    static_kv_dtype static_kv_granularity attention_input_activations
    fp8_dtype_flavor""",
    refused={
        "rotation_config": Refused(_ROTATED),
        "hadamard_config": Refused(_ROTATED),
        "spinquant_config": Refused(_ROTATED, lambda v: v and _rotates_online(v)),
    },
)
# GPTQModel and Transformers write both GPTQ and AWQ.
# Its `activation` only allows coarser inputs.
_GPTQMODEL = AUTO_ROUND | KeyTable(
    read="w_bit wbits q_group_size groupsize format checkpoint_format lm_head",
    harmless="""method meta activation model_name_or_path model_file_base_name
    damp_percent damp_auto_increment true_sequential static_groups mse act_group_aware
    hyb_act tokenizer use_cuda_fp16 model_seqlen module_name_preceding_first_block
    pad_token_id use_exllama disable_exllama exllama_config max_input_length
    cache_block_outputs""",
    refused={
        "rotation": Refused(_ROTATED),
        "krot": Refused(_ROTATED),
        "adapter": Refused(
            "it needs an EoRA adapter. Remove that key, and serve the adapter with "
            "--enable-lora --lora-modules"
        ),
        "pack_dtype": Refused(_OTHER_LAYOUT, lambda v: v and "int32" not in str(v)),
        "is_marlin_format": Refused(_OTHER_LAYOUT),
    },
)
GPTQ = _GPTQMODEL | KeyTable(
    read="desc_act act_order dynamic modules_in_block_to_quantize", harmless=""
)
# The tensors show which modules were left alone, and any other group size.
AWQ = _GPTQMODEL | KeyTable(
    read="zero_point modules_to_not_convert",
    harmless="""dynamic desc_act modules_in_block_to_quantize do_fuse fuse_max_seq_len
    modules_to_fuse""",
    refused={"backend": Refused(_OTHER_LAYOUT, lambda v: "llm" in str(v).lower())},
)
COMPRESSED_TENSORS = AUTO_ROUND | KeyTable(
    read="""config_groups format ignore kv_cache_scheme sparsity_config
    moe_sparsity_config transform_config""",
    harmless="quantization_status global_compression_ratio",
)
MODELOPT = KeyTable(
    read="""quant_method quantization quant_algo group_size ignore exclude_modules
    quantized_layers kv_cache_scheme kv_cache_quant_algo kv_cache_quantized_layers
    weight_scale_encoding""",
    harmless="""producer config_groups kv_cache_schema_version
    kv_cache_deployment_supported effective_bits block_payload_bytes""",
    refused={
        "pre_quant_scale": Refused(
            "its inputs need scaling, which vLLM leaves out. Export it without AWQ"
        ),
        "lora_rank": Refused(
            "it needs SVDQuant's residual, which vLLM leaves out. Export it without"
        ),
        "has_zero_point": Refused("vLLM reads no zero points here. Export it without"),
        "packing": Refused("its tensors are GGML's blocks. Convert it to a GGUF file"),
    },
)
FP8 = _GPTQMODEL | KeyTable(
    read="""weight_block_size ignored_layers modules_to_not_convert scale_fmt
    store_dtype expert_dtype kv_cache_scheme""",
    harmless="dequantize modules_to_convert weight_per_tensor act_per_tensor",
)
TABLES = {
    "gptq": GPTQ,
    "awq": AWQ,
    "auto-round": AUTO_ROUND,
    "compressed-tensors": COMPRESSED_TENSORS,
    "modelopt": MODELOPT,
    "fp8": FP8,
}


def refused_settings(model: ModelConfig) -> Iterator[str]:
    """It warns of a key that no table has, since that is no proof of a fault."""
    settings = getattr(model.hf_config, "quantization_config", None) or getattr(
        model.hf_text_config, "quantization_config", None
    )
    if not isinstance(settings, dict):
        # auto-round puts its rotations here, in a model that it left unquantized.
        yield from _refused(AUTO_ROUND, vars(model.hf_config), "config.json")
        return
    if (table := _table_for(settings)) is None:
        return
    yield from _refused(table, settings, "the quantization settings")
    for name in SETTINGS_FILES:  # Transformers drops from its copy what it lacks
        if file_or_path_exists(model.model, name, model.revision):
            beside = get_hf_file_to_dict(name, model.model, model.revision)
            yield from _refused(table, beside or {}, name)
    own = settings.get("quantization", settings)
    if unknown := [key for key in own if own[key] and not table.knows(key)]:
        logger.warning(
            "The quantization settings have %s, which vllm-platform-plugins does not "
            "know. If that changes the arithmetic, the answers may be wrong.",
            reprlib.repr(unknown),
        )


def _table_for(settings: Mapping[str, Any]) -> KeyTable | None:
    method = (respell(settings, "config.json") or settings).get("quant_method")
    if "quantization" in settings or str(method).startswith("modelopt"):
        return MODELOPT
    return TABLES.get(str(method).replace("intel/", ""))


def _refused(table: KeyTable, settings: Mapping[str, Any], where: str) -> Iterator[str]:
    """At any depth, since a rule for some modules can hold the same keys."""
    for key, value in settings.items():
        if (rule := table.refused.get(key)) and rule.applies_to(value):
            yield f"{key} is {reprlib.repr(value)} in {where}: {rule.why}"
        elif isinstance(value, Mapping) and key != "meta":
            yield from _refused(table, value, where)
