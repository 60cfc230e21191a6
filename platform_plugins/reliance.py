"""Checks the installed vLLM against reliance.toml."""

import inspect
import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from platform_plugins.log import get_logger

logger = get_logger(__name__)


@cache
def entries() -> list[tuple[list[str], str, list[str]]]:
    """Who relies on it, a module or class of vLLM's, and the names needed there."""
    sections = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return [
        (users.split(), _full_path(place), " ".join(names).split())
        for users, section in sections.items()
        for place, (_reason, *names) in section.items()
    ]


def _full_path(place: str) -> str:
    return place if place.startswith("transformers:") else f"vllm.{place}"


@cache
def broken(user: str) -> str | None:
    """The first thing that `user` relies on and vLLM lacks."""
    for users, place, names in entries():
        if user in users and (why := next(_faults(place, names), None)):
            return why
    return None


def why_unusable(user: str, path: str) -> str | None:
    """The same, or else why our own code at that path cannot be imported."""
    if (why := broken(user)) is None:
        try:
            resolve_name(path)
        except ImportError as error:
            return str(error)
    return why


def start(user: str, function: str, *args: Any) -> Any:
    """Calls the function at that path, unless what it relies on does not hold."""
    if (why := why_unusable(user, function)) is None:
        return resolve_name(function)(*args)
    logger.warning("vllm-platform-plugins leaves out its %s part: %s.", user, why)


def _faults(place: str, names: list[str]) -> Iterator[str]:
    try:
        owner = resolve_name(place)
    except Exception as error:  # noqa: BLE001 - whoever asked logs it
        yield f"{place} cannot be imported ({error})"
        return
    for entry in names:
        name, is_function, parameters = entry.removesuffix(")").partition("(")
        if not (hasattr(owner, name) or (not is_function and _sets(owner, name))):
            yield f"{place} has no {name}"
        elif parameters and not _takes(getattr(owner, name), parameters.split(",")):
            yield f"{place}.{name} no longer takes ({parameters})"


def _takes(function: Any, wanted: list[str]) -> bool:
    """Whether its parameters begin with these. One that ends in = can be anywhere."""
    known = inspect.signature(function).parameters.values()
    found = [p.name for p in known if p.name != "self" and p.kind < p.VAR_POSITIONAL]
    leading = [name for name in wanted if not name.endswith("=")]
    if any(p.kind is p.VAR_POSITIONAL for p in known):  # a host's, which passes them on
        return leading[: len(found)] == found[: len(leading)]
    keywords = {name[:-1] for name in wanted if name.endswith("=")}
    return found[: len(leading)] == leading and keywords <= {p.name for p in known}


def _sets(cls: Any, name: str) -> bool:
    """Whether its instances have that attribute, as far as their code shows."""
    if name.startswith("."):
        return name[1:] in inspect.getsource(cls)
    for base in getattr(cls, "__mro__", ()):
        # A list, since from Python 3.14 reading annotations adds to the class.
        methods = [
            inspect.unwrap(f) for f in vars(base).values() if inspect.isfunction(f)
        ]
        if name in inspect.get_annotations(base) or any(
            name in method.__code__.co_names for method in methods
        ):
            return True
    return False
