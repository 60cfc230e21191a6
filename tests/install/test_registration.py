"""Which platform vLLM ends up with, beside other packages and settings."""

import json
import shutil
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import gguf
import openai
import pytest
import torch
from packaging.requirements import Requirement
from safetensors.torch import load_file, save_file

from platform_plugins import api
from tests.support.commands import fake_distribution, run, vllm_with_a_name_changed
from tests.support.models import TRAP_TOKEN, random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import REPOSITORY, Server, startup_error

Q8_0 = gguf.GGMLQuantizationType.Q8_0
IS_VLLM_UNTOUCHED = """
from vllm.plugins import load_general_plugins
load_general_plugins()
load_general_plugins()
from vllm.config import SchedulerConfig
from vllm.platforms import current_platform
print("platform", type(current_platform).__module__)
print("patched", hasattr(SchedulerConfig.get_scheduler_cls, "__wrapped__"))
"""


@pytest.fixture(scope="module")
def acme(tmp_path_factory):
    """A folder that the stranger's package has been installed into."""
    folder = tmp_path_factory.mktemp("acme")
    source = shutil.copytree(
        Path(__file__).with_name("acme_package"), folder / "source"
    )
    arguments = ["--no-build-isolation", "--python", sys.executable, "--target"]
    run("uv", "pip", "install", *arguments, folder / "site", source).check_returncode()
    return folder / "site"


def info(**env):
    return json.loads(run("vllm-platform", "info", "--json", **env).stdout)


@pytest.mark.full
def test_a_separate_package_adds_hardware_and_a_kernel(acme, checkpoints):
    env = {"PYTHONPATH": str(acme), "ACME_CARD": "usable"}
    report = info(**env)
    assert report["selected"] == "acme"
    assert report["hardware"]["cpu"]["attention_backends"][:2] == [
        "ACME_ATTN",
        "NATIVE_PAGED",
    ]
    with Server(
        checkpoints.trapped(),
        "--dtype",
        "float16",
        "--no-headroom",
        env=env,
        fresh=True,
    ) as server:
        assert_greedy(server.model, server.complete(random_prompt(9, 0)), "float16")
        assert "Serving on acme" in server.log
        assert "acme attention ran" in server.log
        with pytest.raises(openai.InternalServerError, match="NaN"):
            server.complete([TRAP_TOKEN])


@pytest.mark.full
def test_a_separate_package_adds_a_format(acme, checkpoints, tmp_path):
    plain = checkpoints.tiny("qwen3")
    packed, rounded = (shutil.copytree(plain, tmp_path / n) for n in ("q8", "rounded"))
    weights, blocks = load_file(plain / "model.safetensors"), {}
    for name, weight in weights.items():
        if name.endswith("_proj.weight"):
            data = gguf.quantize(weight.float().numpy(), Q8_0)
            blocks[name.replace("weight", "blocks")] = torch.from_numpy(data)
            weight.copy_(torch.from_numpy(gguf.dequantize(data, Q8_0)))
        else:
            blocks[name] = weight
    for folder, tensors in ((packed, blocks), (rounded, weights)):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((plain / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "acme"}
    (packed / "config.json").write_text(json.dumps(config))
    with Server(packed, "--dtype=float32", env={"PYTHONPATH": str(acme)}) as server:
        choice = server.complete(random_prompt(9, 0), logprobs=0)
        assert_greedy(rounded, choice, "float16")
        assert "it is Acme's format" in server.log


@pytest.mark.full
def test_an_unusable_card_stops_the_server(acme, checkpoints):
    env = {"PYTHONPATH": str(acme), "ACME_CARD": "unusable"}
    log = startup_error(checkpoints.tiny("llama"), env=env, fresh=True)
    assert "The Acme card is unusable. To serve from the CPU instead, set" in log
    assert info(**env, VLLM_PLATFORM_HARDWARE="cpu")["selected"] == "cpu"


def test_misspelt_hardware_is_refused():
    result = run("vllm-platform", "info", VLLM_PLATFORM_HARDWARE="cpuu")
    assert result.returncode == 1
    assert "Did you mean 'cpu'" in result.stdout


@pytest.mark.full
@pytest.mark.serverless
@pytest.mark.parametrize("reason", ["HARDWARE is none", "vLLM 0.34.0 is installed"])
def test_standing_aside_leaves_vllm_untouched_with_one_warning(tmp_path, reason):
    env = {"PYTHONPATH": tmp_path}
    if "is none" in reason:
        env["VLLM_PLATFORM_HARDWARE"] = "none"
    else:
        fake_distribution(tmp_path, "vllm", "0.34.0")
    result = run("python", "-c", IS_VLLM_UNTOUCHED, **env)
    output = result.stdout + result.stderr
    assert "platform vllm.platforms." in output
    assert "patched False" in output
    assert output.count("the guards are off") == 1
    assert reason in output


@pytest.mark.full
@pytest.mark.serverless
def test_the_guards_start_on_the_platform_that_vllm_was_told_to_take():
    output = run("python", "-c", IS_VLLM_UNTOUCHED, VLLM_TARGET_DEVICE="cpu").stdout
    assert "platform vllm.platforms.cpu" in output
    assert "patched True" in output


@pytest.mark.full
@pytest.mark.serverless
@pytest.mark.parametrize("renamed", ["_no_such_name", "_validate_triton"])
def test_on_a_newer_vllm_our_platform_stays_if_its_needs_hold(tmp_path, renamed):
    fake_distribution(tmp_path, "vllm", "0.99.0")
    vllm_with_a_name_changed(tmp_path, "v1/worker/gpu_worker.py", renamed)
    result = run("python", "-c", IS_VLLM_UNTOUCHED, PYTHONPATH=tmp_path)
    output = result.stdout + result.stderr
    assert ("platform cpu_plugin" in output) == (renamed == "_no_such_name")
    assert "patched True" in output
    assert output.count("vLLM 0.99.0 is installed") == 1


def test_the_cpu_yields_to_a_platform_of_vllms_own(tmp_path):
    (tmp_path / "libtpu.py").touch()
    report = info(PYTHONPATH=tmp_path)
    assert report["selected"] is None
    assert "vLLM's own tpu platform claims" in report["reason"]


def test_info_shows_the_hardware_versions_and_kernels():
    text = run("vllm-platform", "info").stdout
    assert "Selected hardware: cpu\nWhy: no accelerator was found" in text
    assert version("vllm") in text
    assert "TORCH_PAGED" in text


def test_the_base_package_cannot_replace_vllm_or_torch():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert {Requirement(r).name for r in project["dependencies"]} == {
        "gguf",
        "httpx",
        "matplotlib",
        "packaging",
        "pydantic",
    }


def test_every_name_of_the_api_exists():
    assert all(getattr(api, name) for name in api.__all__)
    manual = (REPOSITORY / "docs/adding-hardware.md").read_text()
    assert not [name for name in api.__all__ if name not in manual]
