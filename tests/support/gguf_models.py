"""The GGUF files that tests serve, quantized and split by llama.cpp's own programs."""

import copy
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import gguf
import pytest
import torch
from gguf import Keys

from platform_plugins.quantization.gguf.file import GgufFile
from tests.support import gguf_writer
from tests.support.models import SMOLLM2, byte_tokenizer, tiny_model

LLAMA_CPP = Path(__file__).parents[2] / ".venv/llama.cpp/bin"

# K types need rows of 256 weights, on each of two ranks.
_WIDE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "head_dim": 64,
    "initializer_range": 0.05,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_SHORT = {"rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 128}
FAMILIES = {
    "llama": {
        "attention_bias": True,
        "rope_parameters": _SHORT
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "mixtral": {},
    "qwen2": {"hidden_size": 512},
    "qwen3": {"rope_parameters": _SHORT | {"rope_type": "yarn"}},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_text": _HYBRID | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 512},
    "gemma": {},
    "gemma2": {"query_pre_attn_scalar": 64},
    "gemma3_text": {
        "query_pre_attn_scalar": 64,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
}


def llama_cpp(program, *arguments):
    """Runs one of llama.cpp's programs and returns what it printed."""
    path = shutil.which(program, path=f"{LLAMA_CPP}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        pytest.skip(f"needs {program}, which ci/install-llama-cpp gets with micromamba")
    result = subprocess.run(
        [path, *map(str, arguments)], capture_output=True, text=True, errors="replace"
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@cache
def source_model(name):
    """`name` is one of FAMILIES, or "smollm2"."""
    if name == "smollm2":
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return tiny_model(name, **copy.deepcopy(_WIDE | FAMILIES[name]))


def contents(name):
    """The fields and float32 tensors of `source_model(name)`, to write or to damage."""
    if name == "smollm2":
        from transformers import AutoTokenizer

        vocabulary = gguf_writer.byte_level_fields(
            AutoTokenizer.from_pretrained(SMOLLM2), "smollm"
        )
    else:
        vocabulary = gguf_writer.byte_level_fields(byte_tokenizer(), "gpt-2")
        vocabulary[Keys.Tokenizer.LIST][-1] = "ab"  # llama.cpp demands a merge
        vocabulary[Keys.Tokenizer.MERGES] = ["a b"]
    model = source_model(name)
    fields = gguf_writer.model_fields(model.config) | vocabulary
    return fields, gguf_writer.model_tensors(model)


class GgufFiles:
    """Writes each file once, the first time that a test asks for it."""

    def __init__(self, folder):
        self._folder = folder

    def floats(self, name):
        path = self._folder / f"{name}-F32.gguf"
        return path if path.exists() else gguf_writer.write_gguf(path, *contents(name))

    def quantized(self, name, preset, **types):
        """`types` overrides the preset for tensors, as in attn_v="q8_0"."""
        label = "".join(f"{tensor}.{kind}-" for tensor, kind in types.items())
        path = self._folder / f"{name}-{label}{preset}.gguf"
        if not path.exists():
            flags = [f for t in types.items() for f in ("--tensor-type", "=".join(t))]
            llama_cpp("llama-quantize", *flags, self.floats(name), path, preset, 2)
        return path

    def dequantized(self, name, path):
        """A Transformers checkpoint with the values in `path`, as `gguf` reads them."""
        folder = self._folder / f"{path.stem}-dequantized"
        if not folder.exists():
            dequantized_model(name, path).save_pretrained(folder)
        return folder


def dequantized_model(name, path, decode=gguf.dequantize):
    model = copy.deepcopy(source_model(name))
    # Only to find the bytes: gguf's reader takes many seconds over a real vocabulary.
    file = GgufFile(path)
    for key, parameter in model.named_parameters():
        places = torch.arange(parameter.numel()).view(parameter.shape)
        for target, place in gguf_writer.arrange(model.config, key, places).items():
            kind = file.tensors[target].type
            if kind != gguf.GGMLQuantizationType.F32:
                values = decode(file.read(target).numpy(), kind)
                parameter.data.view(-1)[place] = torch.tensor(values)
    return model


def split(path, folder, tensors_in_part=8):
    flags = ("--split", "--split-max-tensors", tensors_in_part)
    llama_cpp("llama-gguf-split", *flags, path, folder / path.stem)
    return sorted(folder.glob(f"{path.stem}-*-of-*.gguf"))
