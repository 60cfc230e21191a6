"""Puts our class, or our attribute, in front of vLLM's or the user's.

reliance.toml lists each use, with its reason.
"""

import inspect
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, TypeVar, cast

T = TypeVar("T")
Stock = Callable[..., Any]
Mixin: Any = object
"""The base of a class that goes before whichever of vLLM's the host has chosen."""


@cache
def mixed(ours: type, theirs: type) -> type:
    if issubclass(theirs, ours):
        return theirs
    return types.new_class(f"Guarded{theirs.__name__}", (ours, theirs))


def mix_into(instance: Any, ours: type[T]) -> T:
    """The same for an object that vLLM has built already."""
    instance.__class__ = mixed(cast(type, ours), instance.__class__)
    return instance


def unmix(instance: Any, ours: type) -> None:
    if type(instance).__bases__[0] is ours:
        instance.__class__ = type(instance).__bases__[1]


def extends(cls: type, module: str) -> bool:
    """By the base's module, since a host may have bound the base's name to its own."""
    return any(base.__module__ == module for base in cls.__mro__)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    getattr(owner, name)  # or a name that vLLM has changed would fail silently
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def patch(owner: object, name: str) -> Callable[[Stock], None]:
    """Replaces a function for good, by one that takes the original first."""

    def install(wrapper: Stock) -> None:
        stock = getattr(owner, name)

        @wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs)

        # A class method's original is bound to its class already.
        declared = inspect.getattr_static(owner, name)
        is_static = isinstance(declared, staticmethod | classmethod)
        setattr(owner, name, staticmethod(patched) if is_static else patched)

    return install
