"""The four platforms, for a test that runs on each."""

import pytest

from tests.support import npu

full = pytest.mark.full
CARDS = {"nvidia": "t4", "radeon": "rx7900", "ascend": npu.CARD}
SMALL = ("--kv-cache-memory-bytes", 1 << 26, "--max-num-seqs", 4)


def on(*names, quick=True):
    """The CPU, which `make test` runs if `quick`, and these simulated cards.

    Each is named by itself, or by its vendor.
    """
    cards = [
        pytest.param(CARDS.get(name, name), id=name, marks=full)
        for name in names or CARDS
    ]
    cpu = pytest.param(None, id="cpu", marks=() if quick else full)
    return pytest.mark.parametrize("card", [cpu, *cards])


def is_interpreted(card):
    """Triton's interpreter gives about a token a second, so such tests ask for few."""
    return card not in (None, npu.CARD)
