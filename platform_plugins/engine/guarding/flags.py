"""The common options as `vllm serve` flags.

vLLM drops flags that it does not know, so each one writes into `additional_config`.
Where a flag and the JSON set the same option, the later one wins.
"""

import argparse
from typing import Any

from platform_plugins.options import CONFIG_KEY, OptionError, Options, read_options

_VALUES: dict[str, Any] = {
    "guards": {"metavar": "{on,observe,off}"},
    "headroom_factors": {"metavar": "JSON"},
    "fp32_reduce": {"metavar": "NAME", "nargs": "+"},
    "audit_share": {"metavar": "FRACTION"},
    "gemm_kernel": {"metavar": "NAME"},
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    stock = parser._option_string_actions.get("--additional-config")
    if stock is None or isinstance(stock, _MergeAdditionalConfig):
        return
    # argparse has no public way to change an existing flag's action.
    stock.__class__ = _MergeAdditionalConfig

    group = parser.add_argument_group(
        "PlatformPlugins", "vllm-platform-plugins options"
    )

    for name, field in Options.model_fields.items():
        group.add_argument(
            "--" + name.replace("_", "-"),
            action=_SwitchOption if field.annotation is bool else _SetOption,
            default=argparse.SUPPRESS,
            help=field.description,
            **_VALUES.get(name, {}),
        )


class _SetOption(argparse.Action):
    def __call__(
        self, parser: Any, namespace: Any, values: Any, flag: Any = None
    ) -> None:
        config = getattr(namespace, "additional_config", None) or {}
        _store(parser, namespace, {**config, CONFIG_KEY: {self.dest: values}})


class _SwitchOption(_SetOption, argparse.BooleanOptionalAction):
    def __call__(
        self, parser: Any, namespace: Any, values: Any, flag: Any = None
    ) -> None:
        super().__call__(parser, namespace, not flag.startswith("--no-"))


class _MergeAdditionalConfig(argparse.Action):
    """Replaces the object as vLLM's action does, but keeps our earlier options."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, flag: Any = None
    ) -> None:
        if isinstance(values, dict):
            _store(parser, namespace, values)
        else:
            namespace.additional_config = values


def _store(parser: Any, namespace: Any, config: dict[str, Any]) -> None:
    try:
        read_options(config)
    except OptionError as error:
        parser.error(str(error))
    earlier = (getattr(namespace, "additional_config", None) or {}).get(CONFIG_KEY, {})
    ours = {**earlier, **config.get(CONFIG_KEY, {})}
    namespace.additional_config = {**config, CONFIG_KEY: ours}
