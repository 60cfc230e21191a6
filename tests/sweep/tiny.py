"""A tiny random checkpoint of any architecture, from Transformers' default config."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import VOCAB_SIZE, byte_tokenizer
from tests.support.quantize import Scheme

MAX_PARAMETERS = 10_000_000
GPTQ = Scheme("gptq", symmetric=True)

# Each value replaces the default of those of its fields that the config sets.
_SIZES = (
    (VOCAB_SIZE, "vocab_size vocab_size_per_layer_input"),
    (128, "hidden_size n_embd word_embed_proj_dim"),
    (192, "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size"),
    (192, "first_dense_intermediate_size"),
    (64, "moe_intermediate_size expert_ffn_hidden_size"),
    (96, "shared_expert_intermediate_size shared_intermediate_size"),
    (96, "moe_shared_expert_intermediate_size"),
    # Enough for each kind of layer to appear where one in six is global.
    (6, "num_hidden_layers n_layer"),
    (4, "num_attention_heads n_head swa_num_attention_heads index_n_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk zero_expert_num"),
    (1, "n_group topk_group"),
    # Shorter than the prompts, so that ignoring a window changes the answer.
    (24, "sliding_window sliding_window_size"),
    (64, "attention_chunk_size"),  # a whole number of the cache's blocks
    (32, "kv_lora_rank q_lora_rank o_lora_rank laurel_rank router_hidden_size"),
    (32, "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim"),
    (32, "linear_head_dim"),
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads linear_num_heads"),
)
_TOKENS = {"eos_token_id": 256, "bos_token_id": 257, "pad_token_id": 258}
# Its default would make every token as likely as any other.
_COHERE = {"logit_scale": 0.8}
# vLLM serves these with full attention unless the latent has its released size.
_MLA = {"kv_lora_rank": 512}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16}
# By model type: what the rules get wrong, and the fields that vLLM reads and
# Transformers takes for granted.
_EXCEPTIONS = {
    "afmoe": {
        "score_func": "sigmoid",
        "route_norm": True,
        "n_group": 1,
        "topk_group": 1,
    },
    "axk1": _MLA,
    "cohere": _COHERE,
    "cohere2": _COHERE,
    "cohere2_moe": _COHERE,
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
        "initializer_range": 0.5,  # its learned scales are divided by this
    },
    "falcon": {"ffn_hidden_size": 512},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 256},
    "gemma3n_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5},
    "gemma4_text": {"global_head_dim": 128},
    "glm4_moe": {"head_dim": 64},
    "gptj": {"rotary_dim": 16},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 3},
    "hrm_text": {"num_hidden_layers": 2},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32, "num_experts": 4, "moe_topk": 2},
    "hy_v3": {
        "first_k_dense_replace": 1,
        "expert_hidden_dim": 64,
        "route_norm": True,
        "qk_norm": True,
    },
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "longcat_flash": {"num_layers": 2},
    "mamba2": {"num_heads": 4, "n_groups": 1},
    "minimax_m2": {
        "rotary_dim": 32,
        "partial_rotary_factor": 0.5,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"mamba_num_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 64,
        "indexer_budget": 32,
        "indexer_compress_ratio": 4,
    },
    "youtu": _MLA,
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 3},
}
# Matrices that GPTQ's tools leave alone, even inside a layer.
_NOT_PROJECTIONS = re.compile(r"embed|router|altup|\.(gate|wg|shared_expert_gate)\.")


def tiny_config(architecture):
    config_class = getattr(transformers, architecture).config_class
    default = config_class().to_dict()
    settings = {
        field: min(value, default[field]) if type(default[field]) is int else value
        for value, fields in _SIZES
        for field in fields.split()
        if default.get(field)
    }
    if "kv_lora_rank" in default:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    elif head_size := default.get("head_dim"):
        # The heads add up to the hidden size only where the default's do.
        width = head_size * default.get("num_attention_heads", 0)
        settings["head_dim"] = 32 if width == default["hidden_size"] else 64
    settings |= _TOKENS | _EXCEPTIONS.get(config_class.model_type, {})
    return config_class(architectures=[architecture], **settings)


@torch.no_grad()
def write_plain(architecture, folder):
    model_class, config = getattr(transformers, architecture), tiny_config(architecture)
    with torch.device("meta"):
        size = model_class(config).num_parameters()
    assert size <= MAX_PARAMETERS, f"{architecture} still has {size} parameters"
    torch.manual_seed(0)
    model = model_class(config)
    for tensor in model.state_dict().values():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1:
            tensor.normal_(std=0.08)
        else:
            # Transformers starts these at 0 or 1, which would hide one left unapplied.
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    if config.model_type == "dory":
        _split_layers(folder / "model.safetensors")
    return folder


def _split_layers(file):
    """Dory is released with attention and MLP as layers of their own. Transformers
    reads that layout, but cannot write it."""
    parts = {
        "self_attn": (0, "mixer"),
        "lambda_1": (0, "attn_alpha"),
        "mlp": (1, "mixer"),
        "lambda_2": (1, "mlp_alpha"),
    }

    def rename(match):
        offset, part = parts[match[2]]
        return f"layers.{2 * int(match[1]) + offset}.{part}"

    tensors = {
        re.sub(r"layers\.(\d+)\.(\w+)", rename, name): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(tensors, file, {"format": "pt"})


def write_gptq(plain, folder):
    """Returns the checkpoint, and one with the weights that it stands for."""
    config = json.loads((plain / "config.json").read_text())
    # GPT-2 alone stores its matrices as [in, out].
    turn = torch.t if config["model_type"] == "gpt2" else torch.clone
    packed, rounded = {}, {}
    for name, tensor in load_file(plain / "model.safetensors").items():
        if not _is_projection(name, tensor):
            packed[name] = rounded[name] = tensor
            continue
        tensors, weight = GPTQ.quantize(turn(tensor))
        rounded[name] = turn(weight).contiguous()
        packed |= {name.removesuffix("weight") + end: t for end, t in tensors.items()}
    assert packed.keys() != rounded.keys(), "nothing was quantized"
    settings = GPTQ.config()
    if not any(".experts." in name for name in packed.keys() - rounded.keys()):
        settings["dynamic"] = {r"-:.*\.experts": {}}
    quantized = config | {"quantization_config": settings}
    return (
        _write(plain, folder / "gptq", packed, quantized),
        _write(plain, folder / "rounded", rounded, config),
    )


def _is_projection(name, tensor):
    return (
        re.search(r"\.\d+\..*\.weight$", name)
        and not _NOT_PROJECTIONS.search(name)
        and tensor.ndim == 2
        and not any(size % GPTQ.group_size for size in tensor.shape)
    )


def _write(plain, folder, tensors, config):
    shutil.copytree(plain, folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
