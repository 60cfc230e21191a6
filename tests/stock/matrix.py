"""Loads each case without the plugins, and with them if that works."""

from contextlib import contextmanager
from dataclasses import dataclass

from tests.stock.machine import Machine
from tests.stock.pairs import Cover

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
    def __init__(self, checkpoints, settings):
        self._checkpoints = checkpoints
        self.cover = Cover(settings)
        self.comparisons = []
        self.errors = {}
        """Stock vLLM's for each chip and case that was tried, or None."""

    def run(self, chips):
        for stage in (self.cover.try_values, self.cover.try_pairs):
            for chip in chips:
                with self.on(chip) as error_of:
                    stage(chip, error_of)
        return self

    def __str__(self):
        cover = self.cover
        values = set().union(*cover.witnesses.values())
        partly = sum(not found.is_whole for found in self.comparisons)
        return (
            f"{len(self.comparisons)} of {len(self.errors)} cases load in stock vLLM, "
            f"{partly} of them with no repacking. They hold {len(values)} of "
            f"{len(cover.values)} values, and {len(cover.covered)} of those values' "
            f"{len(cover.pairs(values))} pairs."
        )

    @contextmanager
    def on(self, chip):
        def error_of(case):
            if (key := (chip, tuple(case.items()))) not in self.errors:
                arguments = without_us.arguments(case)
                stock = without_us.load(arguments)
                self.errors[key] = stock.get("error")
                if "facts" in stock:
                    ours = with_us.load(arguments)
                    self.comparisons.append(_compare(chip, case, stock, ours))
            return self.errors[key]

        with (
            Machine(chip, self._checkpoints, plugins=False) as without_us,
            Machine(chip, self._checkpoints, plugins=True) as with_us,
        ):
            yield error_of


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
