"""Values past 448 in a float8 KV cache, for which the checkpoint has no scales."""

import pytest

from tests.support import overflows
from tests.support.machines import SMALL
from tests.support.models import random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import Server

pytestmark = pytest.mark.full

TOLERANCE = 0.4  # float8 keeps three bits of each key and value


def large_values(model):
    overflows.scale(model, r"v_proj", 2**11)
    overflows.scale(model, r"o_proj", 2**-11)


def answer(model, *flags):
    flags = ("--kv-cache-dtype=fp8", *flags)
    with Server(model, "--dtype=float16", *SMALL, *flags, card="rx7900") as server:
        return server.complete(random_prompt(20, seed=0), 3, logprobs=0), server.log


def test_they_saturate_only_without_headroom(checkpoints):
    model = overflows.overflowing(checkpoints, "qwen3", large_values)
    choice, log = answer(model, "--guards=observe")
    assert "would give the float8 cache scales" in log
    with pytest.raises(AssertionError):
        assert_greedy(model, choice, "float16", TOLERANCE)
    assert_greedy(model, answer(model)[0], "float16", TOLERANCE)
