"""Sound checkpoints that vLLM alone refuses, or that a check could mistake."""

import shutil

import pytest
from safetensors.torch import load_file

from tests.stock.machine import Machine
from tests.support.machines import SMALL, full
from tests.support.models import byte_tokenizer, random_prompt, tiny_model
from tests.support.oracle import assert_greedy
from tests.support.quantize import Scheme, write_quantized
from tests.support.rewriting import rewritten
from tests.support.server import Server
from tests.support.small_floats import Floats

COMPRESSED = Scheme("compressed-tensors", symmetric=True)
ONE_WORKER = {"distributed_executor_backend": "uni", "dtype": "bfloat16"}
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def check(model, reference, *flags, card=None):
    with Server(
        model, "--dtype=float16", *(() if card else SMALL), *flags, card=card
    ) as server:
        choice = server.complete(
            random_prompt(12, seed=0), 3, logprobs=0, ignore_eos=True
        )
    assert_greedy(reference, choice, "float16")


def save(checkpoints, architecture, **settings):
    def build():
        return tiny_model(architecture, **settings), byte_tokenizer()

    return checkpoints.save(f"{architecture}-{sorted(settings.items())}", build)


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ("qwen3", f"{EMBEDDING}.weight"),
        pytest.param("llama", f"{EMBEDDING}.weight", marks=full),
        pytest.param("gemma2", f"{EMBEDDING}.weight", marks=full),
        pytest.param("gpt2", "transformer.wte.weight", marks=full),
    ],
)
def test_a_tied_model_that_stores_only_the_head(
    checkpoints, tmp_path, architecture, name
):
    def edit(tensors):
        tensors["lm_head.weight"] = tensors.pop(name)

    source = save(checkpoints, architecture, tie_word_embeddings=True)
    check(rewritten(source, tmp_path / "m", edit), source)


@full
@pytest.mark.parametrize(
    "scheme", [Scheme("awq"), Scheme("gptq", symmetric=True)], ids=str
)
def test_qwen2_moe_with_a_shared_expert(checkpoints, tmp_path, scheme):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    source = save(checkpoints, "qwen2_moe", **sizes, shared_expert_intermediate_size=64)
    skipped = {"modules_to_not_convert": ["mlp.gate", "shared_expert_gate"]}
    check(*write_quantized(source, tmp_path, scheme, **skipped))


@pytest.mark.parametrize(
    ("architecture", "modules", "tied", "card"),
    [
        ("qwen3", [HEAD, EMBEDDING], False, None),
        pytest.param("llama", [HEAD], False, None, marks=full),
        pytest.param("qwen2", [HEAD], True, None, marks=full),
        pytest.param("qwen3", [EMBEDDING], True, None, marks=full),
        pytest.param("mixtral", [EMBEDDING], False, None, marks=full),
        pytest.param("qwen3", [HEAD], False, "h100", marks=full),
    ],
)
def test_a_compressed_head_or_embedding(
    checkpoints, tmp_path, architecture, modules, tied, card
):
    source = save(checkpoints, architecture, tie_word_embeddings=tied)
    model, twin = write_quantized(source, tmp_path, COMPRESSED)
    plain = load_file(source / "model.safetensors")
    packed = {
        module: COMPRESSED.quantize(
            plain.get(f"{module}.weight", plain[f"{EMBEDDING}.weight"])
        )
        for module in modules
    }

    def pack(tensors):
        for module, (parts, _) in packed.items():
            tensors.pop(f"{module}.weight", None)
            tensors |= {
                f"{module}.{name}": part.contiguous() for name, part in parts.items()
            }

    def round_off(tensors):
        tensors |= {
            f"{module}.weight": rounded for module, (_, rounded) in packed.items()
        }

    settings = COMPRESSED.config()
    settings["config_groups"]["all"]["targets"] += ["Embedding"] * (
        EMBEDDING in modules
    )
    settings["ignore"] = settings["ignore"][HEAD in modules :]
    model = rewritten(model, tmp_path / "m", pack, quantization_config=settings)
    is_tied = tied and HEAD not in modules
    check(
        model,
        rewritten(twin, tmp_path / "twin", round_off, tie_word_embeddings=is_tied),
        card=card,
    )


@full
def test_mixed_bits_in_a_fused_layer(checkpoints, tmp_path):
    groups = Scheme("compressed-tensors", 8, symmetric=True).config()["config_groups"]
    groups = {"eight": groups["all"] | {"targets": ["re:.*gate_proj"]}}
    groups |= COMPRESSED.config()["config_groups"]
    source, exceptions = checkpoints.tiny("qwen3"), {"gate_proj": {"bits": 8}}
    check(
        *write_quantized(source, tmp_path, COMPRESSED, exceptions, config_groups=groups)
    )


@full
def test_symmetric_gptq_with_the_other_versions_zero_points(checkpoints, tmp_path):
    scheme = Scheme("gptq", symmetric=True, v2=True)
    source = checkpoints.tiny("qwen3")
    check(
        *write_quantized(source, tmp_path, scheme, checkpoint_format="gptq", sym=None)
    )


@full
def test_a_second_copy_of_the_same_file(checkpoints, tmp_path):
    model = rewritten(source := checkpoints.tiny("qwen3"), tmp_path / "m")
    shutil.copy(model / "model.safetensors", model / "model (1).safetensors")
    check(model, source)


@full
def test_a_healthy_checkpoint_with_unused_scales_is_read_once(checkpoints, tmp_path):
    # vLLM leaves NaN in its place for the input scales that W4A16 does not have.
    source = save(checkpoints, "qwen3", hidden_size=128)
    model, _ = write_quantized(source, tmp_path, Floats("NVFP4A16", "modelopt"))
    with Machine("rtx3090", None, plugins=True) as machine:
        outcome = machine.load({"model": str(model)} | ONE_WORKER)
    assert "facts" in outcome, outcome["log"]
    assert outcome["log"].count("shards:   0%") == 1
