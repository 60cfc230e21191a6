"""The files that the benchmarks serve. Each is written once, into `folder`."""

import json

import torch
from safetensors.torch import save_file

from tests.support import gguf_writer
from tests.support.gguf_models import GgufFiles, llama_cpp
from tests.support.models import SMOLLM2
from tests.support.quantize import Scheme

# Llama 3.2 1B's layers, with SmolLM2's vocabulary: 1.07 billion parameters.
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}


def smollm2_q4_0(folder):
    return GgufFiles(folder).quantized("smollm2", "Q4_0")


def large_q4_k_m(folder):
    path, floats = folder / "large-Q4_K_M.gguf", folder / "large-F32.gguf"
    if not path.exists():
        model, tokenizer = _large_model()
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
    (model, tokenizer), scheme = _large_model(), Scheme("awq", group_size=128)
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
    settings = {"dtype": "float16", "quantization_config": scheme.config()}
    (path / "config.json").write_text(json.dumps(model.config.to_dict() | settings))
    return path


def _large_model():
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config = AutoConfig.from_pretrained(SMOLLM2, initializer_range=0.02, **LLAMA_1B)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(SMOLLM2)
