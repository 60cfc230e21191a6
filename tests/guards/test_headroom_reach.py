"""Headroom in Gemma 4, under MLA and with offloaded weights."""

import pytest

from tests.guards.test_headroom import HALF, PROMPTS, check, factors_of
from tests.support import overflows
from tests.support.machines import full
from tests.support.models import VOCAB_SIZE, random_prompt
from tests.support.oracle import assert_greedy
from tests.support.overflows import overflowing, scale
from tests.support.server import Server

_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "global_head_dim": 512,
}
VARIANTS = {
    "shared caches": _GEMMA4
    | {
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    },
    "experts": _GEMMA4
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
}


def soft_scores(model):
    """Gemma 4 does not divide its scores, so its trained norms are small."""
    scale(model, "q_norm", 1 / 16)


def every_branch(model):
    scale(model, r"post_(attention|feedforward)_layernorm\.|post_per_layer", 2**14)
    scale(model, r"0\.self_attn\.[qv]_proj|1\.self_attn\.k_proj|2\..*q_proj", 2**16)
    scale(model, r"3\.self_attn\.o_proj|1\.mlp\.up_proj", 2**16)
    for index, layer in enumerate(model.model.layers):
        layer.layer_scalar.fill_(1 - index / 8)
        if layer.hidden_size_per_layer_input:
            scale(layer, "per_layer_input_gate", 2**-12)
            scale(layer, "per_layer_projection", 2**15)
        if layer.enable_moe_block:
            scale(layer, "experts.down_proj", 2**16)
            layer.experts.gate_up_proj.data[:, 64:] *= 8


def gemma4(checkpoints, variant, *edits):
    settings = VARIANTS[variant]
    return overflowing(checkpoints, "gemma4_text", soft_scores, *edits, **settings)


def check_briefly(server):
    choice = server.complete(random_prompt(30, seed=1), 3, logprobs=0, ignore_eos=True)
    assert_greedy(server.model, choice, "float16")


@pytest.mark.parametrize(
    "variant", ["shared caches", pytest.param("experts", marks=full)]
)
def test_gemma4(checkpoints, variant):
    with Server(gemma4(checkpoints, variant, every_branch), *HALF) as server:
        check(server)
        moved = " ".join(factors_of(server))
        for site in ("stream", "query", "key", "value", "o_proj", "down_proj.input"):
            assert site in moved
        assert ("inner" if variant == "experts" else "per_layer") in moved


@full
@pytest.mark.parametrize("variant", VARIANTS)
def test_gemma4_with_the_guards_off(checkpoints, variant):
    model = gemma4(checkpoints, variant, every_branch)
    with Server(model, *HALF, "--guards=off") as server:
        assert server.complete(PROMPTS[1], 4).text == "!!!!"


@full
@pytest.mark.parametrize("card", ["t4", "rx7900"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_gemma4_on_a_card(checkpoints, variant, card):
    with Server(gemma4(checkpoints, variant, every_branch), *HALF, card=card) as server:
        check_briefly(server)
        assert ("TRITON_PAGED for heads of 512" in server.log) == (card == "t4")


@full
def test_a_shared_float8_cache_is_read_with_its_writers_scales(checkpoints):
    def large_keys(model):
        scale(model, "k_norm", 2**9)
        scale(model, "q_norm", 2**-9)

    model = gemma4(checkpoints, "shared caches", large_keys)
    with Server(model, *HALF, "--kv-cache-dtype=fp8", card="rx7900") as server:
        choice = server.complete(random_prompt(30, seed=1), 3, logprobs=0)
        assert "float8 cache scales of up to 32, in 4 layers" in server.log
    assert_greedy(model, choice, "float16", tolerance=0.15)


@full
def test_latent_attention(checkpoints):
    settings = {
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 64,
        "q_lora_rank": 32,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 64,
    }

    def stream(model):
        scale(model, "embed_tokens|o_proj|down_proj", 2**15)

    model = overflowing(checkpoints, "deepseek_v2", stream, **settings)
    # The H100's defaults for both are FlashInfer's, which are not simulated.
    kernels = "--attention-backend=TRITON_MLA", "--moe-backend=triton"
    with Server(model, *HALF, *kernels, card="h100") as server:
        check_briefly(server)
        assert "stream" in factors_of(server)


@full
@pytest.mark.parametrize(
    "flags",
    [["--cpu-offload-gb=1"], ["--offload-group-size=1", "--enforce-eager"]],
    ids=str,
)
def test_offloaded_weights(checkpoints, flags):
    model = overflowing(checkpoints, "llama", overflows.stream, overflows.gated_product)
    with Server(model, *HALF, *flags, card="h100") as server:
        check_briefly(server)
        assert "stream" in factors_of(server)
