"""Tiny random models as llama.cpp's own converter and quantizer write them."""

import copy
import json
import shutil

import gguf
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.folders import tokenizer_folder
from tests.support.gguf_converter import convert, llama_cpp_source
from tests.support.gguf_models import llama_cpp
from tests.support.models import tiny_model

# K types need rows of 256 weights, on each of two ranks.
_WIDE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "head_dim": 64,
    "initializer_range": 0.05,
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "global_head_dim": 128,
    "final_logit_softcapping": 5.0,
}
_PHI3 = {"num_attention_heads": 4, "original_max_position_embeddings": 1024}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": torch.linspace(1, 2, 24).tolist(),
    "long_factor": torch.linspace(1.5, 16, 24).tolist(),
}
_GLM4_MOE = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "attention_bias": True,
    "use_qk_norm": True,
}
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e5,
    "factor": 16.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}
MODELS = {
    "gemma4-e": (
        "gemma4_text",
        _GEMMA4
        | {
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 64,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 192,
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "intermediate_size": 128,
            "sliding_window": 24,
            "max_position_embeddings": 131072,
        },
    ),
    "qwen3next": (
        "qwen3_next",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 64,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 128,
        },
    ),
    "phi3-window": ("phi3", _PHI3 | {"sliding_window": 24}),
    "phi3-long": (
        "phi3",
        _PHI3
        | {
            "original_max_position_embeddings": 64,
            "rope_parameters": _LONGROPE,
            "tie_word_embeddings": True,
        },
    ),
    "glm4": ("glm4", {}),
    "glm4moe": ("glm4_moe", _GLM4_MOE),
    "glm4moe-groups": (
        "glm4_moe",
        _GLM4_MOE | {"n_group": 4, "topk_group": 2, "use_qk_norm": False},
    ),
    "ministral3": ("ministral3", {"rope_parameters": _MINISTRAL_ROPE}),
}


class ConvertedFiles:
    """Writes each file once. A name is one of MODELS."""

    def __init__(self, folder):
        self._folder = folder

    def checkpoint(self, name):
        folder = self._folder / name
        if not folder.exists():
            model_type, settings = MODELS[name]
            is_gemma = model_type == "gemma4_text"
            tokenizer = _sentencepiece() if is_gemma else gpt2_tokenizer(self._folder)
            sizes = {
                "vocab_size": len(tokenizer),
                "eos_token_id": tokenizer.eos_token_id,
            }
            if is_gemma:
                sizes["vocab_size_per_layer_input"] = len(tokenizer)
            model = tiny_model(model_type, **copy.deepcopy(_WIDE | settings | sizes))
            _vary(model)
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            if model_type == "phi3":  # the converter knows Phi-4's vocabulary by this
                _update(
                    folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer"
                )
            if model_type == "gpt_oss":
                _write_mxfp4(folder, self._folder / f"{name}-mxfp4")
        return folder

    def floats(self, name):
        return self._converted(self.checkpoint(name))

    def mxfp4(self, name):
        """The values of `floats`, with the experts as gpt-oss is published."""
        return self._converted(self.checkpoint(name).with_name(f"{name}-mxfp4"))

    def quantized(self, name, preset):
        path = self._folder / f"{name}-{preset}.gguf"
        if not path.exists():
            source, flags = self.floats(name), ()
            if name == "gpt-oss":
                source = self.mxfp4(name)
                flags = ("--allow-requantize", "--tensor-type", "exps=mxfp4")
            llama_cpp("llama-quantize", *flags, source, path, preset, 2)
        return path

    def dequantized(self, name, path):
        """The checkpoint with the values in `path`, as `gguf` reads them.

        The converter moves rows whole, so each is recognized by its values.
        """
        folder = self._folder / f"{path.stem}-dequantized"
        if folder.exists():
            return folder
        before, after = GgufFile(self.floats(name)), GgufFile(path)
        rounded = {}
        for key, info in after.tensors.items():
            if info.type.name not in ("F32", "MXFP4"):
                rows = before.read(key).flatten(0, -2).numpy()
                values = gguf.dequantize(
                    after.read(key).flatten(0, -2).numpy(), info.type
                )
                rounded.update(zip(map(bytes, rows), values, strict=True))
        shutil.copytree(self.checkpoint(name), folder)
        tensors = _read(folder)
        for tensor in tensors.values():
            for row in tensor.view(-1, tensor.shape[-1]).numpy():
                row[:] = rounded.pop(bytes(row), row)
        assert not rounded
        _write(folder, tensors)
        return folder

    def _converted(self, folder):
        path = self._folder / f"{folder.name}-F32.gguf"
        # Transformers' model has no block for multi-token prediction.
        flags = ["--no-mtp"] if folder.name.startswith(("qwen3next", "glm4moe")) else []
        if not path.exists():
            convert(folder, path, "--outtype", "f32", *flags)
        return path


def _vary(model):
    """Transformers starts these at one value, which would hide one left unapplied."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("e_score_correction_bias"):
            tensor.normal_(std=0.1)
        elif name.endswith(("sinks", "proj_bias")):
            tensor.normal_()
        elif name.endswith("q_norm.weight") and "gemma4" in model.config.model_type:
            tensor /= 8  # it does not divide its scores, so its trained norms are small


def _write_mxfp4(plain, packed):
    """Gives both folders the same random experts: as floats, and as blocks."""
    tensors, blocks = _read(plain), {}
    for name in [name for name in tensors if name.endswith(("up_proj", "down_proj"))]:
        count, inputs, outputs = tensors[name].shape
        shape = (count, outputs, inputs // 32)
        codes = torch.randint(256, (*shape, 16)).byte()
        # Gates are so large that the activation's clamps matter.
        scales = (torch.randint(2, shape) + (118 if "down" in name else 123)).byte()
        blocks |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        tensors[name] = convert_moe_packed_tensors(codes, scales).float().contiguous()
    _write(plain, tensors)
    shutil.copytree(plain, packed)
    _write(
        packed,
        {n: t for n, t in tensors.items() if f"{n}_blocks" not in blocks} | blocks,
    )
    _update(packed / "config.json", quantization_config={"quant_method": "mxfp4"})


def gpt2_tokenizer(cache):
    """The converter takes only the byte-level vocabularies that it knows."""
    file = GgufFile(llama_cpp_source() / "models/ggml-vocab-gpt-2.gguf")
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder(file, cache))
    glms = ["<|user|>", "[gMASK]", "<|observation|>"]  # the converter demands these
    tokenizer.add_tokens(glms, special_tokens=True)
    return tokenizer


def _sentencepiece():
    markers = ["<pad>", "<eos>", "<bos>", "<unk>", "<turn|>"]
    letters = [chr(code) for code in range(33, 127)]
    pieces = [*letters, "\u2581", "ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: index for index, token in enumerate(markers + pieces)}
    model = models.BPE(vocabulary, [("a", "b")], unk_token="<unk>", byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(markers)
    roles = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


def _read(folder):
    return {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()}


def _write(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _update(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
