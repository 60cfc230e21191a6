"""`vllm-platform doctor`, as a user runs it."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from tests.guards.test_readiness import before_a_gelu, bert
from tests.support import overflows
from tests.support.commands import run
from tests.support.layers import WRONG_LAYERS
from tests.support.models import DISTILGPT2, PYTHIA, SMOLLM2, TRAP_TOKEN, damaged
from tests.support.quantize import Scheme, write_quantized
from tests.support.server import REPOSITORY

full = pytest.mark.full


def doctor(*arguments, **env):
    result = run("vllm-platform", "doctor", "--json", *arguments, **env)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert result.returncode == (0 if report["healthy"] else 1)
    return report


def results(report):
    return {check["name"]: check["result"] for check in report["checks"]}


@full
def test_it_finds_an_overflow_and_its_cure(checkpoints, tmp_path):
    picture = tmp_path / "peaks.png"
    flags = ("--dtype=half", "--max-length=300", "--plot", picture)
    report = doctor(overflows.smollm2_with_a_larger_stream(checkpoints), *flags)
    assert "overflows float16" in report["verdict"]
    assert "model.layers.11.mlp.down_proj" in report["verdict"]
    peaks = {layer["layer"]: layer["peak"] for layer in report["layers"]}
    assert peaks["model.layers.10"] < 65504 < peaks["model.layers.11"]
    assert report["healthy"]
    assert len(report["reference"]) == 32
    assert set(results(report).values()) == {"right"}
    assert picture.read_bytes().startswith(b"\x89PNG")


@full
def test_a_healthy_model_gets_a_table():
    result = run("vllm-platform", "doctor", DISTILGPT2, "--dtype", "float16")
    assert result.returncode == 0, result.stderr
    assert "Measuring each layer" in result.stderr
    assert "transformer.h.5 " in result.stdout
    assert result.stdout.splitlines()[-1].startswith("It fits float16 as it is")


@full
def test_a_prompt_that_calibration_misses(checkpoints):
    from transformers import AutoTokenizer

    def build():
        from transformers import AutoModelForCausalLM

        tokenizer = AutoTokenizer.from_pretrained(checkpoints.trapped())
        tokenizer.add_tokens([f"<{TRAP_TOKEN}>"])
        return AutoModelForCausalLM.from_pretrained(checkpoints.trapped()), tokenizer

    model = checkpoints.save("trapped-word", build)
    report = doctor(model, "--dtype", "half", "--prompt", f"a <{TRAP_TOKEN}>")
    assert report["headroom_factors"]
    assert any("recovery then cured" in note for note in report["notes"])


@full
def test_gptq_zero_points_read_the_wrong_way(checkpoints, tmp_path):
    scheme = Scheme("gptq", group_size=64)
    model, _ = write_quantized(overflows.smollm2(checkpoints), tmp_path, scheme)
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    (model / "config.json").write_text(json.dumps(config))
    # Its chats never end, so a short context saves most of the time.
    verdict = doctor(model, "--max-model-len=160")["verdict"]
    assert "finite but looks wrong" in verdict
    assert "the checkpoint is like that" in verdict


@full
def test_a_model_that_rounds_coarsely_is_healthy():
    report = doctor(PYTHIA, "--dtype=float16", "--max-length=300")
    assert report["healthy"]
    assert results(report)["each layer"] == "right"


@full
def test_it_names_a_fault_that_start_up_lets_pass(checkpoints, tmp_path):
    flags = (*WRONG_LAYERS, "--dtype=float16", "--plot", picture := tmp_path / "a.svg")
    model, env = checkpoints.tiny("llama"), {"WRONG": "scale", "PYTHONPATH": REPOSITORY}
    report = doctor(model, *flags, "--max-model-len=200", **env)
    assert (
        "layer 1: model.layers.1.self_attn.o_proj, on native_dense" in report["verdict"]
    )
    assert picture.stat().st_size


@full
def test_a_refusal_is_the_verdict(checkpoints, tmp_path):
    model = shutil.copytree(checkpoints.tiny("qwen3"), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file({n: t.clone() for n, t in tensors.items()}, model / "model.safetensors")
    assert "lacks lm_head.weight" in doctor(model)["verdict"]


@full
def test_it_takes_the_deployments_flags_and_shows_the_answer(tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        f"model: {SMOLLM2}\ndtype: float16\nmax-model-len: 300\napi-key: secret\n"
    )
    question = "What is the capital of Italy?"
    report = doctor("--config", config, "--prompt", question, "--no-headroom")
    assert "Rome" in report["answer"]
    assert report["dtype"] == "float16"
    assert 200 < report["gaps"][-1][0] < 300
    assert "measured no peaks" in report["notes"][0]


@full
def test_an_embedding_model_that_fails_is_not_called_cured(checkpoints):
    model = bert(checkpoints, AutoModel, before_a_gelu)
    report = doctor(model, "--dtype=half", "--no-preflight")
    assert not report["healthy"]
    assert "cures" not in report["verdict"]


@full
def test_a_damaged_tensor_is_named(checkpoints, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    model = damaged(checkpoints.tiny("llama"), tmp_path, name, float("nan"))
    assert name in doctor(model)["verdict"]


def test_a_picture_that_cannot_be_written_is_refused_at_once():
    result = run("vllm-platform", "doctor", "any", "--plot", "peaks.doc")
    assert "must end in .png" in result.stderr
