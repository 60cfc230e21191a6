"""A worker extension with which `selftest --serve` plays a faulty device."""

from itertools import count
from typing import Any


class PassingFault:
    model_runner: Any

    def spoil_step(self, number: str) -> None:
        """That many steps from now, the last layer gives a NaN, once."""
        sample, steps = self.model_runner.sample, count(1)

        def spoil(hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
            if next(steps) == int(number):
                hidden_states = hidden_states * float("nan")
            return sample(hidden_states, *args, **kwargs)

        self.model_runner.sample = spoil
