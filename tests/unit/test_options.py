"""Options as vLLM's own parser and configuration see them."""

import json
import pickle
from dataclasses import replace

import pytest
from vllm.config import replace as vllm_replace
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from platform_plugins.options import OptionError, Options, options_of, read_options
from platform_plugins.reductions import resolve_reductions

OBSERVE = json.dumps({"theirs": 1, "platform_plugins": {"guards": "observe"}})


@pytest.fixture(scope="module")
def parser():
    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())


def engine_config(parser, model, *arguments):
    namespace = parser.parse_args(["--model", str(model), *arguments])
    return AsyncEngineArgs.from_cli_args(namespace).create_engine_config()


@pytest.mark.parametrize(
    "arguments",
    [
        ["--no-sentinel", "--additional-config", OBSERVE],
        ["--additional-config", OBSERVE, "--no-sentinel"],
        [
            "--additional-config.platform_plugins.guards=observe",
            "--additional-config.theirs=1",
            "--no-sentinel",
        ],
        ["--guards", "off", "--no-sentinel", "--additional-config", OBSERVE],
    ],
)
def test_flags_and_json_merge_in_either_order(parser, arguments):
    config = parser.parse_args(arguments).additional_config
    options = read_options(config)
    assert (options.guards, options.sentinel, config["theirs"]) == ("observe", False, 1)
    assert not parser.parse_args([]).additional_config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"platform_plugins": {"sentinal": False}}, "Did you mean 'sentinel'"),
        ({"platform-plugins": {}}, "Did you mean 'platform_plugins'"),
        ({"platform_plugins": {"guards": "maybe"}}, "'maybe'.*'observe'"),
        ({"platform_plugins": "off"}, "must be a JSON object"),
    ],
)
def test_a_mistake_is_an_error_that_suggests_the_cure(config, message):
    with pytest.raises(OptionError, match=message):
        read_options(config)


def test_a_mistake_stops_the_command_line_and_the_python_api(
    parser, checkpoints, capsys
):
    mistake = {"platform_plugins": {"gaurds": "off"}}
    with pytest.raises(SystemExit):
        parser.parse_args(["--additional-config", json.dumps(mistake)])
    assert "Did you mean 'guards'" in capsys.readouterr().err
    arguments = AsyncEngineArgs(
        str(checkpoints.tiny("llama")), additional_config=mistake
    )
    with pytest.raises(ValueError, match="Did you mean 'guards'"):
        arguments.create_engine_config()


def test_a_host_never_sees_our_key_and_every_copy_has_the_options(parser, checkpoints):
    config = engine_config(
        parser, checkpoints.tiny("llama"), "--additional-config", OBSERVE
    )
    assert config.additional_config == {"theirs": 1}
    for copy in (config, vllm_replace(config), pickle.loads(pickle.dumps(config))):
        assert options_of(copy).guards == "observe"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "attention (auto), gemm (auto), state (auto)"),
        (["--fp32-reduce", "none"], "nothing extra"),
        (
            ["--fp32-reduce", "logits"],
            "attention (auto), gemm (auto), logits (asked for), state (auto)",
        ),
        (
            ["--fp32-reduce", "none,Logits", "gemm"],
            "gemm (asked for), logits (asked for)",
        ),
        (["--fp32-reduce=none", "--attention-reduce-in-fp32"], "attention (asked for)"),
    ],
)
def test_fp32_reduce(parser, checkpoints, arguments, expected):
    config = engine_config(parser, checkpoints.tiny("llama"), *arguments)
    assert str(current_platform.reductions(config)) == expected


def test_a_reduction_that_the_hardware_lacks_is_an_error():
    hardware = replace(current_platform.hardware(), fp32_reductions=("gemm",))
    with pytest.raises(OptionError, match="state cannot be honoured on cpu"):
        resolve_reductions(Options(fp32_reduce="state"), hardware, set())


def test_the_environment_gives_the_guards_mode_where_no_option_does(monkeypatch):
    monkeypatch.setenv("VLLM_PLATFORM_GUARDS", "Observe")
    assert read_options(None).guards == read_options({}).guards == "observe"
    assert read_options({"platform_plugins": {"guards": "on"}}).guards == "on"
    monkeypatch.setenv("VLLM_PLATFORM_GUARDS", "obsreve")
    with pytest.raises(OptionError, match=r"VLLM_PLATFORM_GUARDS .* 'observe'"):
        read_options({})
