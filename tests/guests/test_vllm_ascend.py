"""Our contract with vllm-ascend's real wheel, where no server would show it."""

import json
from pathlib import Path

import pytest

from tests.support.commands import run
from tests.support.npu import guest
from tests.support.quantize import Scheme, write_quantized
from tests.support.rewriting import rewritten
from tests.support.versions import IS_VLLM_0_35

pytestmark = [
    pytest.mark.each_release,
    pytest.mark.serverless,
    pytest.mark.full,
    pytest.mark.skipif(not IS_VLLM_0_35, reason="vllm-ascend is for vLLM 0.35"),
]


@pytest.fixture
def holds(tmp_path, monkeypatch):
    def holds(*arguments):
        monkeypatch.chdir(tmp_path)  # it writes logs here, and under HOME
        script = Path(__file__).with_name("under_vllm_ascend.py")
        result = run("python", script, *arguments, **guest.environment(), HOME=tmp_path)
        assert result.stdout.count("it holds"), (
            result.stdout[-3000:] + result.stderr[-4000:]
        )

    return holds


@pytest.fixture
def awq(checkpoints, tmp_path):
    return write_quantized(checkpoints.tiny("qwen3"), tmp_path, Scheme("awq"))


@pytest.mark.parametrize("check", ["configuration", "its_own_methods_stay", "mixins"])
def test_it_stays_the_platform(holds, awq, check):
    holds(check, awq[0])


def test_awq_experts(holds, checkpoints, tmp_path):
    source = checkpoints.tiny("qwen3_moe")
    model, _ = write_quantized(
        source,
        tmp_path,
        Scheme("awq"),
        {"mlp.gate": None},
        modules_to_not_convert=["mlp.gate"],
    )
    holds("experts", model)


def test_modelslims_biases_for_some_norms_are_enough(holds, checkpoints, tmp_path):
    description = {"model_quant_type": "W8A8"}

    def as_modelslim_writes(tensors):
        for name in [n for n in tensors if n.endswith("layernorm.weight")]:
            tensors[name.replace("weight", "bias")] = tensors[name] / 10
        description.update(dict.fromkeys(tensors, "FLOAT"))

    model = rewritten(checkpoints.tiny("qwen3"), tmp_path / "m", as_modelslim_writes)
    (model / "quant_model_description.json").write_text(json.dumps(description))
    holds("preflight", model)
