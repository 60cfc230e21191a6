"""Puts our class, or for a while our attribute, in front of vLLM's or the user's."""

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, TypeVar, cast

T = TypeVar("T")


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


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def patch(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function for good, by one that takes the original first."""

    def install(wrapper: Callable[..., Any]) -> None:
        stock = getattr(owner, name)

        @wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs)

        setattr(owner, name, patched)

    return install
