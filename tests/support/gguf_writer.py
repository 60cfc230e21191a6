"""Writes a Transformers model as a float32 GGUF file, in llama.cpp's conventions.

llama.cpp's converter takes seconds for each file. `test_writer.py` holds this one to
llama.cpp itself, which must compute the model's logits from the result.
"""

import json
from functools import cache

import gguf
import torch
from gguf import Keys

from platform_plugins.quantization.gguf.file import GgufFile

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe_text": gguf.MODEL_ARCH.QWEN35MOE,
    "gemma": gguf.MODEL_ARCH.GEMMA,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
}
_FROM_CONFIG = {
    Keys.LLM.BLOCK_COUNT: "num_hidden_layers",
    Keys.LLM.CONTEXT_LENGTH: "max_position_embeddings",
    Keys.LLM.EMBEDDING_LENGTH: "hidden_size",
    Keys.LLM.FEED_FORWARD_LENGTH: "intermediate_size",
    Keys.LLM.EXPERT_COUNT: "num_experts",
    Keys.LLM.EXPERT_USED_COUNT: "num_experts_per_tok",
    Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: "moe_intermediate_size",
    Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: "shared_expert_intermediate_size",
    Keys.LLM.ATTN_LOGIT_SOFTCAPPING: "attn_logit_softcapping",
    Keys.LLM.FINAL_LOGIT_SOFTCAPPING: "final_logit_softcapping",
    Keys.Attention.HEAD_COUNT: "num_attention_heads",
    Keys.Attention.HEAD_COUNT_KV: "num_key_value_heads",
    Keys.Attention.KEY_LENGTH: "head_dim",
    Keys.Attention.VALUE_LENGTH: "head_dim",
    Keys.Attention.LAYERNORM_RMS_EPS: "rms_norm_eps",
    Keys.Attention.SLIDING_WINDOW: "sliding_window",
    Keys.SSM.CONV_KERNEL: "linear_conv_kernel_dim",
    Keys.SSM.STATE_SIZE: "linear_key_head_dim",
    Keys.SSM.GROUP_COUNT: "linear_num_key_heads",
    Keys.SSM.TIME_STEP_RANK: "linear_num_value_heads",
}
_name_map = cache(gguf.get_tensor_name_map)


def write_gguf(path, fields, tensors):
    architecture = fields[Keys.General.ARCHITECTURE]
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in fields.items():
        if key != Keys.General.ARCHITECTURE:
            kind = gguf.GGUFValueType.get_type(value)
            if kind == gguf.GGUFValueType.INT32:
                kind = gguf.GGUFValueType.UINT32
            writer.add_key_value(key.format(arch=architecture), value, kind)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rewrite_gguf(source, path, changes):
    """A float32 file with these fields and tensors changed, or removed by None."""
    file = GgufFile(source)
    entries = dict(file.metadata.values)
    entries |= {name: file.read(name).view(torch.float32) for name in file.tensors}
    entries = {k: v for k, v in (entries | changes).items() if v is not None}
    tensors = {k: entries.pop(k) for k in [*entries] if torch.is_tensor(entries[k])}
    return write_gguf(path, entries, tensors)


def model_fields(config):
    family = config.model_type
    fields = {
        key: value
        for key, name in _FROM_CONFIG.items()
        if (value := getattr(config, name, None)) is not None
    }
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    fields |= {
        Keys.General.ARCHITECTURE: gguf.MODEL_ARCH_NAMES[ARCHITECTURES[family]],
        Keys.Rope.FREQ_BASE: float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        fields[Keys.Rope.SCALING_TYPE] = rope["rope_type"]
        fields[Keys.Rope.SCALING_FACTOR] = rope["factor"]
    if rope["rope_type"] == "yarn":
        length = rope["original_max_position_embeddings"]
        fields[Keys.Rope.SCALING_ORIG_CTX_LEN] = length
    if family == "gemma3_text":
        period = config.layer_types.index("full_attention") + 1
        fields[Keys.Attention.SLIDING_WINDOW_PATTERN] = period
    if family.startswith("qwen3_5"):
        period = config.layer_types.index("full_attention") + 1
        width = config.linear_num_value_heads * config.linear_value_head_dim
        rotary_dim = int(config.head_dim * rope["partial_rotary_factor"])
        fields |= {
            Keys.LLM.FULL_ATTENTION_INTERVAL: period,
            Keys.SSM.INNER_SIZE: width,
            Keys.Rope.DIMENSION_COUNT: rotary_dim,
            Keys.Rope.DIMENSION_SECTIONS: [*rope["mrope_section"], 0],
        }
    return fields


def byte_level_fields(tokenizer, family):
    content = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [int(gguf.TokenType.NORMAL)] * len(tokens)
    for added in content["added_tokens"]:
        kind = "CONTROL" if added["special"] else "USER_DEFINED"
        kinds[added["id"]] = int(gguf.TokenType[kind])
    fields = {
        Keys.Tokenizer.MODEL: "gpt2",
        Keys.Tokenizer.PRE: family,
        Keys.Tokenizer.LIST: tokens,
        Keys.Tokenizer.TOKEN_TYPE: kinds,
        Keys.Tokenizer.MERGES: [" ".join(m) for m in content["model"]["merges"]],
        Keys.Tokenizer.BOS_ID: tokenizer.bos_token_id,
        Keys.Tokenizer.EOS_ID: tokenizer.eos_token_id,
        Keys.Tokenizer.UNK_ID: tokenizer.unk_token_id,
        Keys.Tokenizer.PAD_ID: tokenizer.pad_token_id,
        Keys.Tokenizer.CHAT_TEMPLATE: tokenizer.chat_template,
    }
    return {key: value for key, value in fields.items() if value is not None}


def model_tensors(model):
    config = model.config
    is_offset = config.model_type.startswith(("gemma", "qwen3_5"))
    tensors = {}
    for name, parameter in model.named_parameters():
        values = parameter.data.float()
        if is_offset and name.endswith("norm.weight") and "linear_attn" not in name:
            values = values + 1
        elif name.endswith("A_log"):
            values = -values.exp()
        tensors |= arrange(config, name, values)
    if config.rope_parameters.get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = rope_factors(config)
    return tensors


def rope_factors(config):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
    plain = 1 / config.rope_parameters["rope_theta"] ** exponents
    return plain / ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]


def arrange(config, name, values):
    """One parameter as the file's tensors, by name. It only moves the values."""
    names = _name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    if ".experts." in name:
        block = f"blk.{name.split('.')[2]}"
        if name.endswith("down_proj"):
            return {f"{block}.ffn_down_exps.weight": values}
        gate, up = values.chunk(2, dim=1)
        return {
            f"{block}.ffn_gate_exps.weight": gate,
            f"{block}.ffn_up_exps.weight": up,
        }
    if config.model_type in ("llama", "mixtral") and name.split(".")[-2] in (
        "q_proj",
        "k_proj",
    ):
        halves = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
        values = halves.swapaxes(1, 2).reshape(values.shape)
    if ".linear_attn." in name and ".norm." not in name:
        values = _tile_value_heads(config, name, values)
    if "conv1d" in name or "shared_expert_gate" in name:
        values = values.squeeze()
    name = name.replace("dt_bias", "dt_proj.bias")
    return {names.get_name(name, try_suffixes=(".weight", ".bias")): values}


def _tile_value_heads(config, name, values):
    key_heads = config.linear_num_key_heads
    repeats = config.linear_num_value_heads // key_heads
    axis = 1 if "out_proj" in name else 0
    order = torch.arange(values.shape[axis])
    has_keys = "in_proj_qkv" in name or "conv1d" in name
    start = 2 * key_heads * config.linear_key_head_dim if has_keys else 0
    order[start:] = order[start:].reshape(key_heads, repeats, -1).swapaxes(0, 1).ravel()
    return values.index_select(axis, order)
