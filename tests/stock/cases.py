"""The cases that stock vLLM loads, as `tests.stock.search` found them."""

import csv
from pathlib import Path

from tests.stock.settings import SETTINGS

_FILE = Path(__file__).with_suffix(".tsv")
_CONSTANTS = {"None": None, "False": False, "True": True}


def read_cases(chip):
    with _FILE.open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    return [
        {name: _CONSTANTS.get(row[name], row[name]) for name in SETTINGS}
        for row in rows
        if row["chip"] == chip
    ]


def write_cases(cases):
    """Each has a chip, and a value of each setting."""
    names = ["chip", *SETTINGS]
    rows = sorted([str(case[name]) for name in names] for case in cases)
    lines = map("\t".join, [names, *rows])
    _FILE.write_text("".join(f"{line}\n" for line in lines))
