"""Tiny checkpoints of each kind of model, in each format that vLLM reads."""

import json
import shutil
from dataclasses import dataclass, field
from functools import cache

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import byte_tokenizer, tiny_model
from tests.support.quantize import Scheme, write_quantized
from tests.support.small_floats import Floats

# Marlin, Machete and the block formats all take these sizes, on one rank or two.
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}
MODELS = {
    "dense": ("llama", {}),
    "experts": ("qwen3_moe", {"moe_intermediate_size": 256}),
    "mla": (
        "deepseek_v3",
        {
            "head_dim": 64,
            "num_key_value_heads": 4,
            "kv_lora_rank": 512,
            "q_lora_rank": 256,
            "first_k_dense_replace": 3,
            "num_nextn_predict_layers": 1,
        },
    ),
    "hybrid": (
        "qwen3_5_text",
        {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    ),
}
# Quantization tools leave these narrow projections alone.
_NARROW = ("in_proj_a", "in_proj_b")


@dataclass(frozen=True)
class Format:
    scheme: object
    settings: dict = field(default_factory=dict)
    """What its `quantization_config` has besides the scheme's."""


_AWQ, _GPTQ = Scheme("awq", group_size=128), Scheme("gptq", 4, 128, symmetric=True)
_AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
_QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
_QUARK = {
    "quant_method": "quark",
    "export": {"kv_cache_group": [], "pack_method": "reorder"},
    "global_quant_config": {"weight": _QUARK_FP8, "input_tensors": _QUARK_FP8},
    "layer_quant_config": {},
    "layer_type_quant_config": {},
}
_FBGEMM = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}

# By vLLM's name for the method, then any variant after a slash. A method that is not
# here is asked to quantize the plain checkpoint.
FORMATS = {
    **dict.fromkeys(("awq", "auto_awq", "awq_marlin"), Format(_AWQ)),
    **dict.fromkeys(("gptq", "auto_gptq", "gptq_marlin"), Format(_GPTQ)),
    "awq/groups of 256": Format(Scheme("awq", group_size=256)),
    "gptq/8 bits": Format(Scheme("gptq", 8, 128, symmetric=True)),
    "gptq/channels": Format(Scheme("gptq", 4, -1, symmetric=True)),
    "moe_wna16": Format(_GPTQ, {"dynamic": {r"-:.*\.gate$": {}}}),
    "humming": Format(_AWQ),
    "humming/3 bits": Format(Scheme("gptq", 3, 128, symmetric=True)),
    "humming/zero points": Format(Scheme("gptq", 4, 128)),
    "inc": Format(_GPTQ, _AUTO_ROUND),
    "inc/zero points": Format(Scheme("gptq", 4, 128), _AUTO_ROUND),
    "compressed-tensors": Format(Scheme("compressed-tensors", 4, 128, symmetric=True)),
    "compressed-tensors/zero points": Format(Scheme("compressed-tensors", 4, 32)),
    "compressed-tensors/fp8": Format(Floats("FP8_DYNAMIC")),
    "compressed-tensors/int8": Format(Floats("W8A8")),
    "compressed-tensors/mxfp4": Format(Floats("MXFP4A16")),
    "compressed-tensors/nvfp4": Format(Floats("NVFP4")),
    "fp8": Format(Floats("FP8", "fp8")),
    "fp8/blocks": Format(Floats("FP8_BLOCK", "fp8")),
    "deepseek_v4_fp8": Format(Floats("FP8_BLOCK", "fp8")),
    "w4afp8": Format(Floats("FP8_BLOCK", "fp8"), {"quant_method": "w4afp8"}),
    "fbgemm_fp8": Format(Floats("FP8_DYNAMIC", "fp8"), _FBGEMM),
    "quark": Format(Floats("FP8", "fp8"), _QUARK),
    "modelopt": Format(Floats("FP8", "modelopt")),
    "modelopt_fp4": Format(Floats("NVFP4", "modelopt")),
    "modelopt_fp4/weights only": Format(Floats("NVFP4A16", "modelopt")),
    "modelopt_mxfp8": Format(Floats("MXFP8", "modelopt")),
}


class Checkpoints:
    """Writes each one the first time that it is asked for."""

    def __init__(self, folder):
        self.folder = folder
        self.plain, self.quantized = cache(self._plain), cache(self._quantized)

    def get(self, model, quantization, load_format):
        source = self.plain(model)
        if quantization in FORMATS:
            source = self.quantized(model, quantization)
        name = _FILE_NAMES.get(load_format)
        return _with_weights_in(source, name) if name else source

    def draft(self, method, model):
        """The speculator's own checkpoint, or None if it needs none."""
        if method == "draft_model":
            return self.plain("dense")
        if method in ("eagle", "eagle3"):
            return _eagle(self.plain("dense"), self.folder / method, method)
        return None

    def _plain(self, model):
        architecture, settings = MODELS[model]
        folder = self.folder / model
        tiny_model(architecture, **_SIZES | settings).half().save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        if model == "mla":
            _add_next_token_layer(folder)
        return folder

    def _quantized(self, model, quantization):
        source, found = self.plain(model), FORMATS[quantization]
        folder = self.folder / f"{model} {quantization.replace('/', ' ')}"
        plain = sorted(
            name.removesuffix(".weight")
            for name in load_file(source / "model.safetensors")
            if name.endswith((*(f"{n}.weight" for n in _NARROW), ".gate.weight"))
            or "eh_proj" in name
        )
        lists = ("modules_to_not_convert", "ignore", "exclude")
        settings = {key: [*plain, "lm_head"] for key in lists} | found.settings
        exceptions = dict.fromkeys(plain)
        return write_quantized(source, folder, found.scheme, exceptions, **settings)[0]


_FILE_NAMES = {
    "pt": "model.pt",
    "npcache": "pytorch_model.bin",
    "mistral": "consolidated.safetensors",
}


def _with_weights_in(source, name):
    folder = source.with_name(f"{source.name} {name}")
    if not folder.exists():
        shutil.copytree(source, folder)
        weights = folder / "model.safetensors"
        if name.endswith(".safetensors"):
            weights.rename(folder / name)
        else:
            torch.save(load_file(weights), folder / name)
            weights.unlink()
    return folder


def _add_next_token_layer(folder):
    """DeepSeek's checkpoints end in one, which Transformers does not write."""
    tensors = load_file(folder / "model.safetensors")
    layer = {
        name.removeprefix("model.layers.1."): tensor
        for name, tensor in tensors.items()
        if name.startswith("model.layers.1.")
    }
    norm, width = tensors["model.norm.weight"], _SIZES["hidden_size"]
    layer |= {
        "enorm.weight": norm,
        "hnorm.weight": norm,
        "shared_head.norm.weight": norm,
        "shared_head.head.weight": tensors["lm_head.weight"],
        "embed_tokens.weight": tensors["model.embed_tokens.weight"],
        "eh_proj.weight": torch.eye(width, 2 * width, dtype=norm.dtype),
    }
    tensors |= {f"model.layers.2.{name}": t.clone() for name, t in layer.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _eagle(dense, folder, method):
    """One layer of the dense model, in the layout of EAGLE's released drafts."""
    if folder.exists():
        return folder
    source, width = load_file(dense / "model.safetensors"), _SIZES["hidden_size"]
    tensors = {
        name.removeprefix("model."): tensor
        for name, tensor in source.items()
        if name.startswith("model.layers.0.")
    }
    config = json.loads((dense / "config.json").read_text()) | {"num_hidden_layers": 1}
    if method == "eagle":
        del tensors["layers.0.input_layernorm.weight"]
        tensors["fc.weight"] = torch.eye(width, 2 * width)
    else:
        # Its attention reads the embedding beside the hidden state.
        for part in "qkv":
            name = f"layers.0.self_attn.{part}_proj.weight"
            tensors[name] = tensors[name].repeat(1, 2)
        tensors["layers.0.hidden_norm.weight"] = source["model.norm.weight"].clone()
        tensors["norm.weight"] = source["model.norm.weight"]
        tensors["lm_head.weight"] = source["lm_head.weight"]
        tensors["fc.weight"] = torch.eye(width, 3 * width)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
