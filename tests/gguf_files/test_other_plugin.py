"""An architecture that we do not read, with and without the real vllm-gguf-plugin."""

import json
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from tests.support.commands import run
from tests.support.gguf_converter import convert
from tests.support.machines import full
from tests.support.models import DISTILGPT2, random_prompt, tiny_model
from tests.support.oracle import assert_greedy
from tests.support.server import Server, startup_error

pytestmark = full

HANDED_OVER = "vllm-gguf-plugin loads {}, since vllm-platform-plugins does not read"
DESCRIBE = """
import json, sys
from importlib.metadata import entry_points
from vllm.engine.arg_utils import EngineArgs
import vllm.plugins

plugins = entry_points(group="vllm.general_plugins")
for name in sys.argv[1].split():
    plugins[name].load()()
vllm.plugins.plugins_loaded = True

for model in sys.argv[2:]:
    args = EngineArgs(model=model)
    config = args.create_model_config()
    found = [args.load_format, config.model_weights, config.served_model_name]
    print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    install = ("-m", "pip", "install", "--no-deps", "--target", folder)
    subprocess.run([sys.executable, *install, "vllm-gguf-plugin==0.0.5"], check=True)
    return folder


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """In its checkpoint's folder, where the other plugin looks for the config."""
    folder = tmp_path_factory.mktemp("starcoder2")
    settings = {"vocab_size": 50257, "head_dim": 32, "hidden_size": 128}
    # That plugin cannot tie a head in vLLM 0.36's Transformers backend.
    tiny_model("starcoder2", tie_word_embeddings=False, **settings).save_pretrained(
        folder
    )
    AutoTokenizer.from_pretrained(DISTILGPT2).save_pretrained(folder)
    return convert(folder, folder / "model-F16.gguf", "--outtype", "f16")


def test_without_it_the_refusal_names_it(path, env):
    log = startup_error(path, env=env)
    assert "general.architecture is 'starcoder2'; it must be one of llama" in log
    assert "vllm-gguf-plugin reads other architectures: install it." in log


def test_the_refusal_says_if_it_is_switched_off(path, env, site):
    env = env | {"VLLM_PLUGINS": "platform_plugins"}
    log = startup_error(path, env=env, site=site)
    assert "it is installed, but vLLM has not loaded it (see VLLM_PLUGINS)" in log


def test_it_serves_the_file(path, env, site):
    with Server(path, "--dtype", "float16", env=env, site=site, card="t4") as server:
        assert server.log.count(HANDED_OVER.format(path)) == 1
        choice = server.complete(random_prompt(6, seed=1), 2, logprobs=0)
    assert_greedy(path.parent, choice, "float16")


@pytest.mark.serverless
@pytest.mark.parametrize("order", ["platform_plugins gguf", "gguf platform_plugins"])
def test_each_file_has_one_owner_in_either_order(path, files, env, site, order):
    ours, tagged = str(files.floats("qwen3")), f"{path.parent}:{path.name}"
    names = (path, tagged, ours)
    result = run("python", "-c", DESCRIBE, order, *names, PYTHONPATH=site, **env)
    log = result.stdout + result.stderr
    assert json.dumps(["gguf", str(path), str(path)]) in log, log
    assert json.dumps(["gguf", str(path), tagged]) in log, log
    assert json.dumps(["packed_gguf", ours, ours]) in log, log
    assert log.count(HANDED_OVER.format(path)) == 1
