"""Zeros from a broken download are told from those of pruning and merging."""

import random

import gguf
import pytest
import torch

from platform_plugins.guards.preflight.holes import HoleFinder

ROWS, WIDTH = 512, 2304


def weights(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return (torch.randn(ROWS, WIDTH) / 20).bfloat16().to(dtype)


def as_blocks(kind):
    def encode(matrix):
        kinds = gguf.GGMLQuantizationType
        return torch.from_numpy(gguf.quantize(matrix.float().numpy(), kinds[kind]))

    return encode


ENCODINGS = {
    "bfloat16": torch.Tensor.bfloat16,
    "float32": torch.Tensor.float,
    "float8": lambda matrix: (matrix * 1000).to(torch.float8_e4m3fn),
    "int8": lambda matrix: (matrix * 400).round().char(),
    "Q8_0": as_blocks("Q8_0"),
    "Q4_0": as_blocks("Q4_0"),
}


def some(count, share=0.5):
    return torch.rand(count) < share


def by_blocks(rows, columns):
    keep = some((ROWS // rows, WIDTH // columns))
    return keep.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def corner(rows, columns):
    keep = torch.ones(ROWS, WIDTH)
    keep[rows, columns] = 0
    return keep


KEPT = {
    "rows": lambda: some((ROWS, 1)),
    "heads": lambda: by_blocks(64, WIDTH),
    "padding": lambda: corner(slice(-100, None), slice(None)),
    "rows and columns": lambda: some((ROWS, 1)) * by_blocks(ROWS, 128),
    "rows and a tenth": lambda: some((ROWS, 1)) * some((ROWS, WIDTH), 0.9),
    "rows and half": lambda: some((ROWS, 1)) * some((ROWS, WIDTH)),
    "nearly all": lambda: some((ROWS, WIDTH), 0.001),
    "rows and blocks": lambda: some((ROWS, 1)) * by_blocks(32, 32),
    "blocks": lambda: by_blocks(16, 576),
    "a widened model": lambda: corner(slice(300), slice(100, None)),
    "a triangle": lambda: torch.ones(ROWS, WIDTH).tril(),
    "a diagonal": lambda: torch.eye(ROWS, WIDTH),
    "nothing": lambda: torch.zeros(ROWS, WIDTH),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("pattern", KEPT)
def test_what_is_zero_on_purpose_passes(pattern, encoding):
    matrix = weights()
    for _ in range(5):
        pruned = ENCODINGS[encoding]((matrix * KEPT[pattern]()).float() + 0.0)
        assert HoleFinder().inspect("weight", pruned) is None


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("length", [4096, 65536, 1 << 30])
@pytest.mark.parametrize("num_ranks", [1, 3])
def test_a_hole_is_found(encoding, length, num_ranks):
    sound, chance = ENCODINGS[encoding](weights()), random.Random(0)
    finders = [HoleFinder(rank, num_ranks) for rank in range(num_ranks)]
    found = 0
    for _ in range(50):
        data = (holed := sound.clone()).view(-1).view(torch.uint8)
        start = 8 * chance.randrange(len(data) // 8 - 1024)
        data[start : start + length] = 0
        found += any(finder.inspect("weight", holed) for finder in finders)
    # One that starts within a few weights of a row's end looks like pruning.
    assert found >= 48
