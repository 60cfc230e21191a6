"""Finds the matrix's cases: `python -m tests.stock.search` writes cases.tsv.

Run it for a new vLLM, or after a change to the settings. It takes about 40 minutes.
"""

import tempfile
from functools import partial
from pathlib import Path

from tests.stock.cases import write_cases
from tests.stock.checkpoints import Checkpoints
from tests.stock.machine import Machine
from tests.stock.pairs import Cover, describe, fewest
from tests.stock.settings import CHIPS, SETTINGS


def search(checkpoints):
    """Stock vLLM's error, or None, for each chip and case that was tried."""
    cover, errors = Cover(SETTINGS), {}

    def error_of(chip, machine, case):
        if (key := (chip, tuple(case.items()))) not in errors:
            errors[key] = machine.load(machine.arguments(case)).get("error")
        return errors[key]

    for stage in (cover.try_values, cover.try_pairs):
        for chip in CHIPS:
            with Machine(chip, checkpoints, plugins=False) as machine:
                stage(chip, partial(error_of, chip, machine))
    return errors


def main():
    with tempfile.TemporaryDirectory() as folder:
        errors = search(Checkpoints(Path(folder)))
    loading = [(chip, dict(case)) for (chip, case), why in errors.items() if not why]
    print(f"{len(loading)} of {len(errors)} cases load in stock vLLM.")
    print(describe([case for _, case in loading]))
    kept = list(fewest({"chip": chip} | case for chip, case in loading))
    write_cases(kept)
    print(f"The test needs {len(kept)} of them.")


if __name__ == "__main__":
    main()
