"""What becomes of vLLM's arguments, alone and beside vllm-gguf-plugin."""

import json

import pytest

from tests.support.commands import fake_distribution, run

pytestmark = [pytest.mark.serverless, pytest.mark.each_release]

# What vllm-gguf-plugin 0.0.5 does to the arguments of a model that ends in .gguf.
OTHER_PLUGIN = """
import os
from vllm.engine.arg_utils import EngineArgs

def register():
    stock = EngineArgs.create_model_config

    def claim(args):
        if args.model.endswith(".gguf"):
            args.quantization = args.load_format = args.config_format = "gguf"
            args.model_weights, args.model = args.model, os.path.dirname(args.model)
        return stock(args)

    EngineArgs.create_model_config = claim
"""
DESCRIBE = """
import json, sys
from importlib.metadata import entry_points
from vllm.engine.arg_utils import EngineArgs
import vllm.plugins

plugins = entry_points(group="vllm.general_plugins")
for name in sys.argv[2:]:
    plugins[name].load()()
vllm.plugins.plugins_loaded = True
assert "gguf" not in sys.modules  # other models do not pay for it

model = sys.argv[1]
for config in (
    EngineArgs(model=model).create_engine_config().model_config,
    EngineArgs(model=model, quantization="gguf").create_model_config(),
):
    found = [config.quantization, config.model_weights, config.served_model_name]
    print(json.dumps(found))
EngineArgs(model=model, tokenizer=model, load_format="pt").create_engine_config()
"""


@pytest.mark.full
@pytest.mark.parametrize(
    "order",
    [
        ("platform_plugins", "gguf"),
        ("gguf", "platform_plugins"),
    ],
    ids=" then ".join,
)
def test_one_plugin_owns_the_file(files, env, tmp_path, order):
    entry = "[vllm.general_plugins]\ngguf = vllm_gguf_plugin:register\n"
    fake_distribution(tmp_path, "vllm_gguf_plugin", "0.0.5", entry)
    (tmp_path / "vllm_gguf_plugin.py").write_text(OTHER_PLUGIN)
    path = str(files.quantized("qwen3", "Q4_K_M"))
    result = run("python", "-c", DESCRIBE, path, *order, PYTHONPATH=tmp_path, **env)
    log = result.stdout + result.stderr
    assert log.count(json.dumps(["packed_gguf", path, path])) == 2, log
    assert log.count(f"vllm-platform-plugins, not vllm-gguf-plugin, loads {path}") == 2
    assert f"--load-format pt cannot read {path}. Leave --load-format out." in log
