"""Our contract with vllm-ascend's real wheel, as far as it runs with no card."""

import json
import zipfile
from pathlib import Path

import pytest

from tests.support import npu
from tests.support.commands import run
from tests.support.gguf_models import GgufFiles
from tests.support.quantize import Scheme, write_quantized
from tests.support.rewriting import rewritten
from tests.support.server import REPOSITORY
from tests.support.versions import IS_VLLM_0_35

RELEASE = "0.35.0rc1"
pytestmark = [
    pytest.mark.each_release,
    pytest.mark.serverless,
    pytest.mark.full,
    pytest.mark.skipif(not IS_VLLM_0_35, reason="vllm-ascend is for vLLM 0.35"),
]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Unpacked and not installed: it pins development builds of the vendor's torch."""
    folder = tmp_path_factory.mktemp("vllm-ascend")
    pip = (
        "-m",
        "pip",
        "download",
        "--no-deps",
        "--only-binary=:all:",
        "--dest",
        folder,
    )
    run("python", *pip, f"vllm-ascend=={RELEASE}").check_returncode()
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as files:
        files.extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def holds(wheel, tmp_path, monkeypatch):
    def holds(*arguments):
        monkeypatch.chdir(tmp_path)  # it writes logs here, and under HOME
        script = Path(__file__).with_name("under_vllm_ascend.py")
        paths = f"{wheel}:{npu.SITE}:{REPOSITORY}"
        result = run("python", script, *arguments, PYTHONPATH=paths, HOME=tmp_path)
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


def test_an_awq_layer(holds, awq):
    holds("layer", *awq)


def test_a_gguf_layer_and_embedding(holds, tmp_path):
    files = GgufFiles(tmp_path)
    path = files.quantized("gemma2", "Q4_K_M")
    holds("layer", path, files.dequantized("gemma2", path))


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
