"""Launch settings that `selftest --tune` saved, which take the place of the tables'.

The file is {"format": 1, "chips": {family: {slot: {field: value}}}}. A slot is one
entry of a table, such as "gemm/16" or "attention/128/decode".
"""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from platform_plugins import envs
from platform_plugins.log import get_logger

logger = get_logger(__name__)

Changes = dict[str, int]
Tiling = TypeVar("Tiling", bound=Any)

FORMAT = 1
_POWERS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
CHOICES = {
    "rows": _POWERS[4:],
    "keys": _POWERS[4:],
    "columns": _POWERS[4:],
    "num_warps": _POWERS[:5],
    "num_stages": (1, 2, 3, 4, 5),
    "programs_per_core": _POWERS[:5],
}
"""The fields that can be tuned, and their values in order."""


def path() -> Path:
    return envs.cache_folder() / "tuning.json"


def tuned(family: str, slot: str, default: Tiling) -> Tiling:
    changes = saved().get(family, {}).get(slot)
    return _changed(default, tuple(changes.items())) if changes else default


@cache
def saved() -> dict[str, dict[str, Changes]]:
    if not os.path.exists(path()):  # unlike Path's, false for a forbidden folder too
        return {}
    try:
        chips = _parse(path().read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot use {path()}: {error}. Delete that file.") from error
    logger.info("Using the launch settings in %s for %s.", path(), ", ".join(chips))
    return chips


@contextmanager
def trying(family: str, slot: str, changes: Changes) -> Iterator[None]:
    slots = saved().setdefault(family, {})
    before, slots[slot] = slots.get(slot, {}), changes
    try:
        yield
    finally:
        slots[slot] = before


def save(family: str, slot: str, changes: Changes) -> None:
    """Keeps the file's other slots, and those of other chips."""
    saved.cache_clear()
    saved().setdefault(family, {})[slot] = changes
    path().parent.mkdir(parents=True, exist_ok=True)
    # A server that is starting must not read half a file.
    with tempfile.TemporaryDirectory(dir=path().parent) as folder:
        whole = Path(folder, "whole")
        whole.write_text(json.dumps({"format": FORMAT, "chips": saved()}, indent=2))
        whole.replace(path())


@cache
def _changed(default: Any, changes: tuple[tuple[str, int], ...]) -> Any:
    if unknown := dict(changes).keys() - vars(default).keys():
        raise ValueError(f"Cannot use {path()}: that kernel has no {min(unknown)}.")
    return replace(default, **dict(changes))


def _parse(text: bytes) -> dict[str, dict[str, Changes]]:
    try:
        content = _object(json.loads(text))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if content.get("format") != FORMAT:
        raise ValueError(f"its format is {content.get('format')!r}, not {FORMAT}")
    chips = _object(content.get("chips"))
    for slots in chips.values():
        for slot, changes in _object(slots).items():
            for name, value in _object(changes).items():
                if type(value) is not int or value not in CHOICES.get(name, ()):
                    raise ValueError(f"{slot!r} cannot have {name!r} = {value!r}")
    return chips


def _object(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"it has a {type(value).__name__} in place of an object")
    return value
