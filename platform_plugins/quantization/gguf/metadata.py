"""A file's key-value pairs, read with the type and range that the reader needs."""

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from platform_plugins.quantization.errors import CheckpointError

T = TypeVar("T")


class Metadata:
    """In a key, "{arch}" stands for the architecture, as it does in `gguf.Keys`.

    A field with no default is required.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self.keys_read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self._expand(key) in self.values

    def get(self, key: str) -> Any:
        self.keys_read.add(key := self._expand(key))
        return self.values.get(key)

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    def integer(
        self, key: str, default: int | None = None, low: int = 1, high: int = 1 << 24
    ) -> int:
        def is_valid(value: Any) -> bool:
            return type(value) is int and low <= value <= high

        return self._read(key, default, is_valid, f"an integer from {low} to {high}")

    def positive(self, key: str, default: float | None = None) -> float:
        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 < value < math.inf

        return float(self._read(key, default, is_valid, "a positive number"))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._read(key, default, lambda v: type(v) is bool, "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._read(key, default, lambda v: type(v) is str, "a string")

    def array(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        def is_valid(value: Any) -> bool:
            if type(value) is not list or not value:
                return False
            return type(value[0]) is kind and length in (None, len(value))

        wanted = f"an array of {length or 'some'} {kind.__name__} values"
        return self._read(key, None, is_valid, wanted)

    def per_layer(self, key: str, num_layers: int) -> list[int]:
        """A positive integer for each layer, or one for all."""
        if not isinstance(self.get(key), list):
            return [self.integer(key)] * num_layers
        values = self.array(key, int, num_layers)
        if min(values) < 1:
            raise self.refusal(key, "positive in every layer")
        return values

    def require(self, key: str, value: float, why: str) -> None:
        """The field is absent, or has the one value that can be served."""
        if self.get(key) not in (None, value):
            raise self.refusal(key, f"{value}, {why}")

    def refusal(self, key: str, wanted: str) -> CheckpointError:
        value = self.get(key)
        found = "missing" if value is None else reprlib.repr(value)
        if isinstance(value, list):
            found += f" ({len(value)} values)"
        return CheckpointError(f"{self._expand(key)} is {found}; it must be {wanted}.")

    def _read(
        self, key: str, default: T | None, is_valid: Callable[[Any], bool], wanted: str
    ) -> T:
        value = self.get(key)
        if value is None and default is not None:
            return default
        if not is_valid(value):
            raise self.refusal(key, wanted)
        return value

    def _expand(self, key: str) -> str:
        return key.replace("{arch}", self.architecture) if "{arch}" in key else key
