"""Loads each case without the plugins, and with them if that works."""

from dataclasses import dataclass

from tests.stock.machine import Machine

# These differ between any two starts.
_ARBITRARY = ("instance_id", "_port", "_port_list", "mm_shm_cache_buffer_name")


@dataclass(frozen=True)
class Comparison:
    chip: str
    case: dict
    dtype: str
    """The one that vLLM resolves."""
    is_whole: bool
    """False if its kernels' own repacking of the weights needs a device."""
    error: str | None
    """With the plugins."""
    changes: dict
    """By a fact's name, its values without and with the plugins."""
    log: str


class Matrix:
    def __init__(self, checkpoints):
        self._checkpoints = checkpoints
        self.comparisons = []
        self.refusals = []
        """Stock vLLM's, each with its chip and case."""

    def run(self, chip, cases):
        with (
            Machine(chip, self._checkpoints, plugins=False) as without_us,
            Machine(chip, self._checkpoints, plugins=True) as with_us,
        ):
            for case in cases:
                arguments = without_us.arguments(case)
                stock = without_us.load(arguments)
                if "error" in stock:
                    self.refusals.append((chip, case, stock["error"]))
                else:
                    ours = with_us.load(arguments)
                    self.comparisons.append(_compare(chip, case, stock, ours))
        return self


def _compare(chip, case, stock, ours):
    before = stock["facts"]
    after = ours.get("facts", before)
    changes = {
        name: (before.get(name), after.get(name))
        for name in before | after
        if before.get(name) != after.get(name) and not name.endswith(_ARBITRARY)
    }
    dtype = before["model_config.dtype"].removeprefix("torch.")
    error = ours.get("error")
    log = ours["log"][-3000:]
    return Comparison(chip, case, dtype, stock["is_whole"], error, changes, log)
