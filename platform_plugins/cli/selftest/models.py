"""Small random models for `selftest --serve`.

Each writer returns what to serve, and leaves in the model the values that it stored.
"""

import json
import re
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

RARE_TOKEN = 300
# Widths that every vendor's quantized kernels take.
_SIZES: dict[str, Any] = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
_MERGE = "t", "h"
_TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<eos>", "".join(_MERGE)]
_TOKENS += [f"<{index}>" for index in range(len(_TOKENS), _SIZES["vocab_size"])]
_EOS = _TOKENS.index("<eos>")
_GROUP = 128
_AWQ_ORDER = 0, 2, 4, 6, 1, 3, 5, 7


def new_model() -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        **_SIZES, initializer_range=0.06, bos_token_id=None, eos_token_id=_EOS
    )
    return LlamaForCausalLM(config).eval().requires_grad_(False)


def healthy(model: Any, folder: Path) -> Path:
    model.half().save_pretrained(folder)
    model.float()
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(_TOKENS)}, [_MERGE]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")
    wrapped.save_pretrained(folder)
    return folder


def overflowing(model: Any, folder: Path) -> Path:
    """The residual stream passes 65,504 for every token."""
    for name, weight in model.named_parameters():
        if re.search("embed_tokens|o_proj|down_proj", name):
            weight *= 2**16
    return healthy(model, folder)


def rarely_overflowing(model: Any, folder: Path) -> Path:
    """Only one token has anything in channel 0, which the first layer amplifies."""
    embedding, attention = model.model.embed_tokens, model.model.layers[0].self_attn
    embedding.weight[:, 0], embedding.weight[RARE_TOKEN, 0] = 0, 20
    attention.v_proj.weight[:, 0] = 30_000
    model.lm_head.weight[RARE_TOKEN] = 0
    return healthy(model, folder)


def awq(model: Any, folder: Path) -> Path:
    healthy(model, folder)
    tensors = {}
    for name, weight in model.named_parameters():
        if not name.endswith("_proj.weight"):
            tensors[name] = weight.half()
            continue
        groups = weight.T.reshape(-1, _GROUP, len(weight))
        scales = (groups.abs().amax(1, keepdim=True) / 7).half().float()
        zeros = torch.randint(7, 9, scales.shape)
        integers = (groups / scales + zeros).round().clamp(0, 15)
        weight.copy_(((integers - zeros) * scales).flatten(0, 1).T)
        layer = name.removesuffix("weight")
        tensors[f"{layer}qweight"] = _pack(integers.flatten(0, 1))
        tensors[f"{layer}qzeros"] = _pack(zeros[:, 0])
        tensors[f"{layer}scales"] = scales[:, 0].half().contiguous()
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "awq", "bits": 4, "group_size": _GROUP}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = settings | {"version": "gemm", "zero_point": True}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _pack(nibbles: torch.Tensor) -> torch.Tensor:
    ordered = nibbles.long().unflatten(1, (-1, 8))[..., _AWQ_ORDER]
    return (ordered << 4 * torch.arange(8)).sum(-1).int().contiguous()


def gguf_file(model: Any, folder: Path) -> Path:
    config, path = model.config, folder / "model.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(_TOKENS)
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_token_types([kinds[token == "<eos>"] for token in _TOKENS])
    writer.add_token_merges([" ".join(_MERGE)])
    writer.add_eos_token_id(_EOS)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = "F32" if weight.ndim == 1 else "Q4_0" if "proj" in name else "Q8_0"
        encoding = gguf.GGMLQuantizationType[kind]
        blocks = gguf.quantize(weight.numpy(), encoding)
        weight.copy_(torch.tensor(gguf.dequantize(blocks, encoding)))
        if re.search("[qk]_proj", name):  # llama.cpp rotates neighbouring rows
            halves = blocks.reshape(-1, 2, config.head_dim // 2, blocks.shape[1])
            blocks = halves.swapaxes(1, 2).reshape(blocks.shape)
        stored = str(names.get_name(name, try_suffixes=[".weight"]))
        writer.add_tensor(stored, blocks, raw_dtype=encoding)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
