"""The settings that the matrix varies, with their values from vLLM's own registries."""

from typing import get_args

from vllm.config.cache import CacheDType
from vllm.config.model import ModelDType
from vllm.config.parallel import DistributedExecutorBackend
from vllm.config.speculative import MTPModelTypes, SpeculativeMethod
from vllm.model_executor.layers.quantization import QuantizationMethods
from vllm.model_executor.model_loader import LoadFormats

from tests.stock.checkpoints import FORMATS, MODELS

CHIPS = ("t4", "rx7900", "mi300x", "a100", "rtx3090", "rtx4090", "b200", "h100")

# vLLM takes each model's own name for "mtp" as that method.
_SPECULATION = set(get_args(SpeculativeMethod)) - set(get_args(MTPModelTypes)) | {"mtp"}
# The first value of each is the one that asks least of a chip.
SETTINGS = {
    "model": tuple(MODELS),
    "dtype": ("float16", *sorted(set(get_args(ModelDType)) - {"float16"})),
    "quantization": (None, *sorted({*get_args(QuantizationMethods), *FORMATS})),
    "cache": get_args(CacheDType),
    "speculation": (None, *sorted(_SPECULATION)),
    "lora": (False, True),
    "load format": get_args(LoadFormats),
    "executor": ("uni", *sorted(set(get_args(DistributedExecutorBackend)) - {"uni"})),
}
DEFAULTS = {name: values[0] for name, values in SETTINGS.items()}
# Values with which stock vLLM loads nothing here, by the reason.
_NEVER_LOAD = {
    "it refuses the checkpoint": ("inc/zero points",),
    "they need checkpoints that we cannot write": (
        *("inkling2", "modelopt_int8", "modelopt_mixed", "fp8_ds_mla", "mxfp4_mla"),
        *("dflash", "dfly", "dspark", "single_forward", "double_forward"),
    ),
    "they need a package, a connector or a peer": (
        *("torchao", "modelexpress", "tensorizer", "model_share"),
        "extract_hidden_states",
    ),
    "they need the device itself": (
        *("mxfp4", "mxfp4_hadamard32", "fastsafetensors", "instanttensor"),
    ),
    "they are for other chips": (
        *("fp8_inc", "octave_k3v4", "octave_k3v3", "octave_k3v3_compact"),
    ),
}
NEVER_LOAD = {value for values in _NEVER_LOAD.values() for value in values}


def engine_arguments(case, checkpoints):
    """What a user would give vLLM, for one value of each setting."""
    quantization, method = case["quantization"], case["speculation"]
    model = checkpoints.get(case["model"], quantization, case["load format"])
    arguments = {
        "model": str(model),
        "dtype": case["dtype"],
        "quantization": quantization and quantization.partition("/")[0],
        "kv_cache_dtype": case["cache"],
        "allow_deprecated_quantization": True,
        "enable_lora": case["lora"],
        "load_format": case["load format"],
        "distributed_executor_backend": case["executor"],
        "tensor_parallel_size": 2 if case["executor"] == "mp" else 1,
        # Headroom runs one step of this size, in Triton's interpreter.
        "max_num_batched_tokens": 16,
        "max_num_seqs": 2,
        "max_model_len": 256,
    }
    if quantization == "online":
        arguments["quantization_config"] = {"linear": "fp8_per_tensor"}
    if method:
        speculation = {"method": method, "num_speculative_tokens": 1}
        if draft := checkpoints.draft(method, case["model"]):
            speculation["model"] = str(draft)
        arguments["speculative_config"] = speculation
    return arguments
