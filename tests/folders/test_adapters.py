"""An adapter is applied whole, as PEFT applies it, or refused with the cure."""

import re

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support import multimodal
from tests.support.folders import last_line
from tests.support.machines import SMALL, full, on
from tests.support.models import random_prompt, tiny_model
from tests.support.oracle import assert_greedy
from tests.support.server import Server

EVERYWHERE = ["embed_tokens", "down_proj", "lm_head"]


def tuned(folder, model, targets, untrained="nothing"):
    """The flags that serve it, and the model with it merged in."""
    settings = LoraConfig(r=4, lora_alpha=4, target_modules=targets)
    model = get_peft_model(model, settings)
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_" in name and untrained not in name:
            parameter.data.normal_(std=0.2)
    model.save_pretrained(folder / "adapter")
    model.merge_and_unload().save_pretrained(folder / "merged")
    return (
        "--enable-lora",
        "--lora-modules",
        f"tuned={folder / 'adapter'}",
    ), folder / "merged"


def ask(server, name):
    server.model, base = name, server.model
    choice = server.complete(random_prompt(12, 0), 4, logprobs=0, ignore_eos=True)
    server.model = base
    return choice


@full
def test_an_embedding_that_would_be_left_out(checkpoints, tmp_path):
    base = checkpoints.tiny("llama")
    flags, merged = tuned(tmp_path, tiny_model("llama"), EVERYWHERE[:2])
    with Server(base, *SMALL, *flags, "--guards", "off") as server:
        choice = ask(server, "tuned")
    with pytest.raises(AssertionError):
        assert_greedy(merged, choice, "bfloat16")
    words = last_line(base, *flags)
    assert re.search("embed_tokens.*--enable-lora-embedding-modules", words)


@on("ascend")
def test_the_flag_that_applies_it(checkpoints, tmp_path, card):
    base = checkpoints.tiny("llama")
    flags, merged = tuned(tmp_path, tiny_model("llama"), EVERYWHERE)
    flags += ("--enable-lora-embedding-modules", "--dtype=float16")
    with Server(base, *SMALL, *flags, card=card) as server:
        assert_greedy(merged, ask(server, "tuned"), "float16")
        assert_greedy(base, ask(server, server.model), "float16")


@full
def test_an_adapter_for_a_deeper_model(checkpoints, tmp_path):
    flags, _ = tuned(tmp_path, tiny_model("llama", num_hidden_layers=3), ["v_proj"])
    assert "model.layers.2.self_attn.v_proj" in last_line(
        checkpoints.tiny("llama"), *flags
    )


@full
@pytest.mark.parametrize("flag", ["-pp=2", "-tp=2"])
def test_parts_that_are_untrained_or_on_another_rank(checkpoints, tmp_path, flag):
    targets = [*EVERYWHERE, "q_proj"]
    flags, merged = tuned(
        tmp_path, tiny_model("llama"), targets[:2] + targets[3:], "embed"
    )
    with Server(
        checkpoints.tiny("llama"), *SMALL, *flags, flag, "--dtype=float16"
    ) as server:
        assert_greedy(merged, ask(server, "tuned"), "float16")


@full
def test_the_users_own_choice_of_modules_stands(checkpoints, tmp_path):
    flags, _ = tuned(tmp_path, tiny_model("llama"), ["o_proj", "down_proj"])
    flags += ("--lora-target-modules", "o_proj")
    with Server(checkpoints.tiny("llama"), *SMALL, *flags) as server:
        assert re.search("--lora-target-modules leaves out.*down_proj", server.log)


@full
def test_a_vision_tower_that_would_be_left_out(checkpoints, tmp_path):
    from transformers import AutoModelForImageTextToText

    base = multimodal.llava(checkpoints)[0]
    model = AutoModelForImageTextToText.from_pretrained(base)
    flags, _ = tuned(tmp_path, model, ["v_proj"])
    flags += ("--mm-encoder-attn-backend=TORCH_SDPA",)
    words = last_line(base, *flags)
    assert re.search("vision_tower.*--enable-tower-connector-lora", words), words
    with Server(base, *SMALL, *flags, "--language-model-only") as server:
        assert ask(server, "tuned").finish_reason == "length"
