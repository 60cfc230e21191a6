"""Edits that make a healthy model overflow float16, each in a different place.

Most keep the model's function, since powers of two cancel exactly in float32.
"""

import json
import re
import zlib

import torch
from safetensors.torch import save_file

from tests.support.models import SMOLLM2, TRAP_TOKEN, byte_tokenizer, tiny_model


def scale(model, pattern, factor, rows=slice(None)):
    matched = [p for name, p in model.named_parameters() if re.search(pattern, name)]
    assert matched, pattern
    for parameter in matched:
        parameter.data[rows] *= factor
        assert parameter.abs().max() < 60_000, "the weights themselves must fit"


def gated_product(model, layer=1, unit=5):
    mlp = model.model.layers[layer].mlp
    scale(mlp, "up_proj", 2**16, unit)
    scale(mlp, "gate_proj", 8, unit)
    mlp.down_proj.weight.data[:, unit] /= 2**12


def values(model, layer=0):
    scale(model.model.layers[layer].self_attn, "v_proj", 2**16)
    scale(model.model.layers[layer].self_attn, "o_proj.weight", 2**-10)


def queries(model, layer=1):
    attention = model.model.layers[layer].self_attn
    scale(attention, "q_proj", 2**15)
    if not hasattr(attention, "q_norm"):
        scale(attention, "k_proj", 2**-15)


def stream(model, layer=0, channel=7):
    """Every block adds 2^13 to 2^16 times as much, and one channel most of all."""
    factor = 2**16 if model.config.model_type == "gpt2" else 2**13
    scale(model, r"embed_tokens|wte|wpe|o_proj|out_proj|down_proj|c_proj", factor)
    if model.config.model_type != "gpt2":
        scale(model, rf"layers\.{layer}\.\w+_attn\.o(ut)?_proj", 8, channel)
    if model.config.tie_word_embeddings:
        scale(model, r"model\.norm\.weight|ln_f", 1 / factor)


def sandwich(model):
    """As in Gemma 3, the norms after each block write huge values to the stream."""
    for name, weight in model.named_parameters():
        if re.search("post_(feedforward|mlp)_layernorm", name):
            weight.data = 30_000 * (1 + weight.data.abs() / 4)
    scale(model, r"layers\.1\.mlp\.down_proj", 2**16)


def huge_scores(model):
    # The same for every key, so softmax ignores it. Channel 15 barely rotates.
    attention = model.model.layers[0].self_attn
    attention.q_proj.bias.data[15::32], attention.k_proj.bias.data[15::32] = 64, 2048
    attention.q_proj.weight.data[15::32] = attention.k_proj.weight.data[15::32] = 0


def experts(model, layer=1):
    block = model.model.layers[layer].mlp.experts
    block.gate_up_proj.data[:, block.gate_up_proj.shape[1] // 2 :] *= 2**15
    block.down_proj.data /= 2**6


def overflowing(checkpoints, architecture, *edits, **settings):
    def build():
        model = tiny_model(architecture, **settings)
        for edit in edits:
            edit(model)
        # So that the checkpoint and the float32 oracle hold the very same weights.
        return model.half().float(), byte_tokenizer()

    digest = f"{zlib.crc32(repr(settings).encode()):x}"
    name = "-".join([architecture, *(edit.__name__ for edit in edits), digest])
    return checkpoints.save(name, build)


def trapped_in(checkpoints, tensor, *edits):
    """Only the trap token has anything in channel 0, which one tensor amplifies."""

    def build():
        model = tiny_model("llama")
        model.model.embed_tokens.weight.data[:, 0] = 0
        model.model.embed_tokens.weight.data[TRAP_TOKEN, 0] = 20
        model.lm_head.weight.data[TRAP_TOKEN] = 0
        model.model.layers[0].self_attn.o_proj.weight.data[0] = 0
        model.get_parameter(f"model.layers.0.{tensor}.weight").data[:, 0] = 30_000
        for edit in edits:
            edit(model)
        return model, byte_tokenizer()

    name = "-".join(["trapped", tensor, *(edit.__name__ for edit in edits)])
    return checkpoints.save(name, build)


def rare_stream(model):
    """Only the trap token sends the stream past 65,504, which no fold can cure."""
    embedding, block = model.model.embed_tokens.weight.data, model.model.layers[0]
    embedding[:, 0], embedding[TRAP_TOKEN, 0] = 0, 20
    model.lm_head.weight.data[TRAP_TOKEN] = 0
    block.self_attn.o_proj.weight.data[0] = 0
    block.mlp.gate_proj.weight.data[3] = block.mlp.up_proj.weight.data[3] = 0
    block.mlp.gate_proj.weight.data[3, 0] = block.mlp.up_proj.weight.data[3, 0] = 10
    block.mlp.down_proj.weight.data[:, 3] = torch.linspace(-30, 30, 64)


def smollm2(checkpoints):
    """Its massive activation, raised from 24,000 to about what Gemma 3 reaches."""

    def build():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
        model.model.layers[11].mlp.down_proj.weight.data[507] *= 32
        scale(model, r"layers\.20\.mlp\.up_proj", 2**11)
        scale(model, r"layers\.20\.mlp\.down_proj", 2**-11)
        return model, AutoTokenizer.from_pretrained(SMOLLM2)

    return checkpoints.save("overflowing-smollm2", build)


def smollm2_with_a_larger_stream(checkpoints):
    """Four times as large, which changes none of its answers."""

    def build():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
        scale(model, "embed_tokens|o_proj|down_proj", 4)
        scale(model, r"model\.norm\.weight", 1 / 4)  # since its head is tied
        model.config.rms_norm_eps *= 4**2
        return model, AutoTokenizer.from_pretrained(SMOLLM2)

    return checkpoints.save("smollm2-with-a-larger-stream", build)


def lora(path, folder):
    """An adapter in PEFT's layout, and the checkpoint with it merged in."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(path)
    torch.manual_seed(0)
    targets, tensors = ["v_proj", "o_proj", "down_proj"], {}
    for name, layer in model.named_modules():
        if name.endswith(tuple(targets)):
            a = (torch.randn(8, layer.in_features) / 4).half()
            b = (torch.randn(layer.out_features, 8) * layer.weight.std() / 2).half()
            layer.weight.data += b.float() @ a.float()
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    model.save_pretrained(folder / "merged")
    (adapter := folder / "adapter").mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": targets, "peft_type": "LORA"}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return adapter, folder / "merged"
