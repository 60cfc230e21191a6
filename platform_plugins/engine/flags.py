"""The common options as `vllm serve` flags.

vLLM drops flags that it does not know, so each one writes into `additional_config`.
Where a flag and the JSON set the same option, the later one wins.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from vllm.utils.argparse_utils import FlexibleArgumentParser

from platform_plugins.mixing import patch
from platform_plugins.options import CONFIG_KEY, OptionError, Options, read_options


def add_flags(parser: argparse.ArgumentParser) -> None:
    stock = parser._option_string_actions.get("--additional-config")
    if stock is None or isinstance(stock, _MergeAdditionalConfig):
        return
    # argparse has no public way to change an existing flag's action.
    stock.__class__ = _MergeAdditionalConfig

    group = parser.add_argument_group(
        "PlatformPlugins", "vllm-platform-plugins options"
    )

    def add(option: str, action: type[argparse.Action], **kwargs: Any) -> None:
        group.add_argument(
            "--" + option.replace("_", "-"),
            action=action,
            default=argparse.SUPPRESS,
            help=Options.model_fields[option].description,
            **kwargs,
        )

    add("guards", _SetOption, metavar="{on,observe,off}")
    add("preflight", _SwitchOption)
    add("headroom", _SwitchOption)
    add("headroom_factors", _SetOption, metavar="JSON")
    add("sentinel", _SwitchOption)
    add("recovery", _SwitchOption)
    add("runaway", _SwitchOption)
    add("fp32_reduce", _SetOption, nargs="+", metavar="NAME")
    add("attention_reduce_in_fp32", _SwitchOption)
    add("gemm_kernel", _SetOption, metavar="NAME")


def read_yaml_booleans() -> None:
    @patch(FlexibleArgumentParser, "load_config_file")
    def _(stock: Callable[..., list[str]], self: Any, file_path: str) -> list[str]:
        # vLLM drops a false switch of a subcommand, and YAML reads on and off as such.
        flags = stock(self, file_path)
        for key, value in yaml.safe_load(Path(file_path).read_bytes()).items():
            if key == "guards" and value is True:
                flags.insert(flags.index("--guards") + 1, "on")
            elif key == "guards" and value is False:
                flags += ["--guards", "off"]
            elif value is False and key.replace("-", "_") in Options.model_fields:
                flags.append("--no-" + key.replace("_", "-"))
        return flags


class _SetOption(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        config = getattr(namespace, "additional_config", None) or {}
        update = {CONFIG_KEY: {self.dest: self.value(values, option_string or "")}}
        _store(parser, namespace, {**config, **update})

    def value(self, values: Any, flag: str) -> Any:
        return values


class _SwitchOption(_SetOption, argparse.BooleanOptionalAction):
    def value(self, values: Any, flag: str) -> bool:
        return not flag.startswith("--no-")


class _MergeAdditionalConfig(argparse.Action):
    """Replaces the object as vLLM's action does, but keeps our earlier options."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if isinstance(values, dict):
            _store(parser, namespace, values)
        else:
            namespace.additional_config = values


def _store(
    parser: argparse.ArgumentParser,
    namespace: argparse.Namespace,
    config: dict[str, Any],
) -> None:
    try:
        read_options(config)
    except OptionError as error:
        parser.error(str(error))
    earlier = (getattr(namespace, "additional_config", None) or {}).get(CONFIG_KEY, {})
    ours = {**earlier, **config.get(CONFIG_KEY, {})}
    namespace.additional_config = {**config, CONFIG_KEY: ours}
