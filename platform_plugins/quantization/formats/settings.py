"""AWQ and GPTQ settings as their many writers spell them, brought to one spelling."""

import json
from collections.abc import Mapping
from typing import Any

import regex

from platform_plugins.host import host
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.refusals import refuse

SETTINGS_FILES = ("quantize_config.json", "quant_config.json")

_SYNONYMS = {
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "groupsize": "group_size",
    "act_order": "desc_act",
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "awq": {"zero_point": True, "version": "gemm"},
    "gptq": {"sym": True, "desc_act": False, "checkpoint_format": "gptq"},
}
_ALLOWED: dict[str, dict[str, tuple[Any, ...]]] = {
    "awq": {"bits": (4,), "version": ("gemm",)},
    "gptq": {"bits": (4, 8), "checkpoint_format": ("gptq", "gptq_v2")},
}
_SWITCHES = ("sym", "desc_act", "zero_point", "lm_head")
_WORDS = ("quant_method", "version", "checkpoint_format", "format")


def parse_settings(data: bytes, source: str) -> dict[str, Any]:
    try:
        settings = json.loads(data)  # from bytes, it honours a byte-order mark
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{source} is not valid JSON: {error}.") from error
    if not isinstance(settings, dict):
        raise CheckpointError(f"{source} must hold a JSON object.")
    return settings


def readable(config: Mapping[str, Any], method: str) -> dict[str, Any] | None:
    """The checked settings, or None if only vLLM's own kernels can take them."""
    try:
        return normalize({"quant_method": method, **config}, "the quantization_config")
    except CheckpointError as error:
        refuse(error, vllm_accepts=host().has_stock_gemms)
        return None


def normalize(settings: Mapping[str, Any], source: str) -> dict[str, Any] | None:
    """The same settings, checked, or None if they are neither AWQ's nor GPTQ's."""
    if clean := respell(settings, source):
        _check(clean, source)
        for pattern, rule in (clean.get("dynamic") or {}).items():
            _check_pattern(pattern, source)
            _check(clean | rule, f"the dynamic rule {pattern!r} of {source}")
    return clean


def respell(settings: Mapping[str, Any], source: str) -> dict[str, Any] | None:
    """The same, but it lets through what we cannot serve: another method may."""
    names = {_SYNONYMS.get(key, key) for key in settings}
    method = settings.get("quant_method")
    if not method and "bits" in names:
        method = "awq" if names & {"zero_point", "version"} else "gptq"
    method = str(method).strip().lower()
    if method not in _DEFAULTS:
        return None

    given = _respell_fields(settings, source)
    # Newer writers say `format`, and leave the older key at its default.
    layout = "version" if method == "awq" else "checkpoint_format"
    if "format" in given and (layout not in given or given["format"] == "gptq_v2"):
        given[layout] = given["format"]
    clean: dict[str, Any] = _DEFAULTS[method] | given | {"quant_method": method}
    if rules := clean.get("dynamic"):
        if not isinstance(rules, Mapping) or not all(
            isinstance(rule or {}, Mapping) for rule in rules.values()
        ):
            raise CheckpointError(
                f"dynamic is {rules!r} in {source}. An object from regular expressions "
                "to objects of settings would work."
            )
        clean["dynamic"] = {
            p: _respell_fields(rule or {}, source) for p, rule in rules.items()
        }
    return clean


def _respell_fields(settings: Mapping[str, Any], source: str) -> dict[str, Any]:
    clean: dict[str, Any] = {}
    for key, value in settings.items():
        if value is None:
            continue
        name = _SYNONYMS.get(key, key)
        text = str(value).strip().lower()
        if name in ("bits", "group_size"):
            if not regex.fullmatch(r"-?\d{1,9}(\.0)?", text):
                raise CheckpointError(
                    f"{key} is {value!r} in {source}, not a whole number."
                )
            value = int(float(text))
        elif name in _SWITCHES:
            if text not in ("true", "false", "1", "0"):
                raise CheckpointError(
                    f"{key} is {value!r} in {source}, not true or false."
                )
            value = text in ("true", "1")
        elif name in _WORDS:
            value = text
        if name in clean and clean[name] != value:
            raise CheckpointError(
                f"{source} gives {name} as {clean[name]} and as {value}."
            )
        clean[name] = value
    return clean


def _check_pattern(pattern: str, source: str) -> None:
    try:
        regex.compile(pattern.removeprefix("+:").removeprefix("-:"))
    except regex.error as error:
        raise CheckpointError(
            f"The dynamic rule {pattern!r} of {source} is not a regular expression: "
            f"{error}."
        ) from error


def _check(settings: Mapping[str, Any], source: str) -> None:
    method = settings["quant_method"]
    for name, allowed in _ALLOWED[method].items():
        if settings.get(name) not in allowed:
            raise CheckpointError(
                f"{name} is {settings.get(name)!r} in {source}. For {method.upper()}, "
                f"{' or '.join(map(repr, allowed))} would work."
            )
    group_size = settings.get("group_size")
    if group_size != -1 and not (group_size and group_size > 0 and group_size % 8 == 0):
        raise CheckpointError(
            f"group_size is {group_size} in {source}. A multiple of 8, such as 128, "
            "or -1 for one group in each channel, would work."
        )
