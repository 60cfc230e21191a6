"""The files that the benchmarks serve. Each is written once, into `folder`."""

import json
import shutil

import torch
from safetensors.torch import save_file

from tests.support import gguf_writer
from tests.support.gguf_models import GgufFiles, llama_cpp
from tests.support.models import SMOLLM2
from tests.support.quantize import Scheme, plain_smollm2, write_quantized
from tests.support.small_floats import Floats

# Llama 3.2 1B's layers, with SmolLM2's vocabulary: 1.07 billion parameters.
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
# By model type. The second has 0.7 billion parameters, and uses a third for a token.
_SIZES = {
    "llama": LLAMA_1B,
    "qwen3_moe": {
        "hidden_size": 1024,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    "qwen3_5_text": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_value_heads": 16,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
}


def smollm2_gguf(folder, preset="Q4_0"):
    return GgufFiles(folder).quantized("smollm2", preset)


def smollm2_floats(folder, preset):
    """In one of compressed-tensors' presets, such as NVFP4."""
    return _smollm2_in(folder / f"smollm2-{preset}", Floats(preset))


def smollm2_integers(folder, method):
    return _smollm2_in(folder / f"smollm2-{method}", Scheme(method, group_size=64))


def _smollm2_in(home, scheme):
    if not (home / "quantized/config.json").exists():
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir()
        write_quantized(plain_smollm2(home), home, scheme)
    return home / "quantized"


def random_q4_k_m(folder, kind="llama"):
    path, floats = folder / f"{kind}-Q4_K_M.gguf", folder / f"{kind}-F32.gguf"
    if not path.exists():
        model, tokenizer = _random_model(kind)
        fields = gguf_writer.model_fields(model.config)
        fields |= gguf_writer.byte_level_fields(tokenizer, "smollm")
        gguf_writer.write_gguf(floats, fields, gguf_writer.model_tensors(model))
        unfinished = path.with_suffix(".part")
        llama_cpp("llama-quantize", floats, unfinished, "Q4_K_M")
        unfinished.rename(path)
        floats.unlink()
    return path


def large_awq(folder):
    path = folder / "large-AWQ"
    if (path / "config.json").exists():
        return path
    (model, tokenizer), scheme = _random_model("llama"), Scheme("awq", group_size=128)
    tensors, packed = {}, {}
    for name, weight in model.named_parameters():
        if "proj" not in name:
            tensors[name] = weight.data.half()
            continue
        # Packing is slow, and the values do not matter.
        if weight.shape not in packed:
            packed[weight.shape] = scheme.quantize(weight.data)[0]
        for suffix, tensor in packed[weight.shape].items():
            tensors[name.replace("weight", suffix)] = tensor.clone()
    tokenizer.save_pretrained(path)
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    settings = {
        "architectures": [type(model).__name__],
        "dtype": "float16",
        "quantization_config": scheme.config(),
    }
    (path / "config.json").write_text(json.dumps(model.config.to_dict() | settings))
    return path


def _random_model(kind):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    config = AutoConfig.for_model(
        kind,
        vocab_size=len(tokenizer),
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        **_SIZES[kind],
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32), tokenizer
