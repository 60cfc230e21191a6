"""Settings as users really save them, and caches as a crash really leaves them."""

import json
import shutil
from pathlib import Path

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from cpu_plugin.native import compiler
from platform_plugins.options import Options, read_options
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.folders import tokenizer_folder
from tests.support.gguf_models import GgufFiles


@pytest.fixture(scope="module")
def vllm_parser():
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    return parser


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("guards: off", [], {"guards": "off"}),
        ("guards: on", [], {}),
        ("guards: observe", [], {"guards": "observe"}),
        ("guards: off", ["--guards", "on"], {}),
        ("headroom: false\nsentinel: no", [], {"headroom": False, "sentinel": False}),
        ("no-headroom: true", [], {"headroom": False}),
        ("attention_reduce_in_fp32: false", [], {}),
        ("additional-config: {platform_plugins: {guards: off}}", [], {"guards": "off"}),
    ],
)
def test_a_config_file_means_what_it_says(vllm_parser, tmp_path, text, flags, expected):
    (path := tmp_path / "serve.yaml").write_text(text)
    args = vllm_parser.parse_args(["serve", "model", "--config", str(path), *flags])
    assert read_options(args.additional_config) == Options(**expected)


@pytest.fixture
def model(checkpoints, tmp_path):
    return Path(shutil.copytree(checkpoints.tiny("qwen3"), tmp_path / "model"))


def generation_config(model):
    config = AsyncEngineArgs(model=str(model)).create_model_config()
    return config.try_get_generation_config()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_changes_nothing(model, encoding):
    settings = {"eos_token_id": [2, 7], "temperature": 0.2, "do_sample": True}
    (model / "generation_config.json").write_text(json.dumps(settings), encoding)
    (model / "config.json").write_text((model / "config.json").read_text(), encoding)
    assert generation_config(model).items() >= settings.items()


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("text", ['{"temperature": 0.2,}', ""])
def test_a_file_that_cannot_be_parsed_is_named(model, name, text):
    (model / name).write_text(text)
    with pytest.raises(ValueError, match=f"model/{name} is not a valid JSON file"):
        generation_config(model)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:4096], lambda b: b[:99] + bytes(len(b) - 99)]
)
def test_a_damaged_library_is_built_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "first"))
    source = Path(compiler.__file__).with_name("row_scan.c")
    whole = compiler.built(source)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    (path := tmp_path / "platform_plugins" / whole.name).parent.mkdir()
    path.write_bytes(damage(whole.read_bytes()))
    assert compiler.built(source).read_bytes() == whole.read_bytes()


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "tokenizer.json").write_text(""),
        lambda folder: (folder / "tokenizer_config.json").unlink(),
        lambda folder: (folder / "config.json").write_text("{}"),
    ],
)
def test_a_damaged_gguf_folder_is_built_again(tmp_path, damage):
    def contents():
        folder = tokenizer_folder(file, tmp_path / "cache")
        return folder, {path.name: path.read_bytes() for path in folder.iterdir()}

    file = GgufFile(GgufFiles(tmp_path).floats("llama"))
    folder, whole = contents()
    damage(folder)
    assert contents() == (folder, whole)
