"""The PyTorch paged attention against PyTorch's own dense attention in float64."""

import pytest
import torch
import torch.nn.functional as F

from platform_plugins.kernels.torch_attention import (
    paged_attention,
    plan_attention,
    write_cache,
)

HEADS, KV_HEADS, HEAD_SIZE, BLOCK = 6, 2, 32, 16
# (new tokens, tokens in all): prefill, a later chunk, and decodes of mixed lengths.
BATCH = [(300, 300), (1, 17), (7, 40), (1, 1), (1, 16), (1, 700), (1, 33)]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def attend(dtype, heads_first=False, magnitude=1.0, window=None, **features):
    """Returns our output and the reference's, with NaN in every unused cache slot."""
    torch.manual_seed(0)
    table = torch.randperm(len(BATCH) * 44).view(len(BATCH), -1).int()
    shape = (table.numel(), BLOCK, KV_HEADS, 2 * HEAD_SIZE)
    cache = torch.full(shape, torch.nan, dtype=dtype).transpose(1, 2)
    cache = cache.contiguous() if heads_first else cache
    queries, new_entries, slots, starts, expected = [], [], [], [0], []
    for blocks, (new, total) in zip(table, BATCH, strict=True):
        query = (magnitude * torch.randn(new, HEADS, HEAD_SIZE)).to(dtype)
        entries = (magnitude * torch.randn(total, KV_HEADS, 2 * HEAD_SIZE)).to(dtype)
        positions, old = torch.arange(total), total - new
        cache[blocks[positions[:old] // BLOCK], :, positions[:old] % BLOCK] = entries[
            :old
        ]
        slots.append(blocks[positions[old:] // BLOCK] * BLOCK + positions[old:] % BLOCK)
        queries.append(query)
        new_entries.append(entries[old:])
        starts.append(starts[-1] + new)
        expected.append(reference(query, entries, window, **features))

    query, lengths = torch.cat(queries), [total for _, total in BATCH]
    plan = plan_attention(
        cache, table, torch.cat(slots), starts, lengths, HEADS, window
    )
    write_cache(*torch.cat(new_entries).chunk(2, dim=-1), cache, plan)
    output = torch.full_like(query, torch.nan)
    paged_attention(query, cache, output, plan, HEAD_SIZE**-0.5, **features)
    return output.double(), torch.cat(expected)


def reference(query, entries, window, soft_cap=None, alibi_slopes=None, sinks=None):
    query = query.double().transpose(0, 1)
    entries = entries.double().transpose(0, 1).repeat_interleave(HEADS // KV_HEADS, 0)
    keys, values = entries.chunk(2, dim=-1)
    positions = torch.arange(keys.shape[1])
    distance = positions[-query.shape[1] :, None] - positions
    bias = torch.zeros(HEADS, *distance.shape, dtype=torch.float64)
    if soft_cap:
        scores = query @ keys.mT * HEAD_SIZE**-0.5
        bias += soft_cap * torch.tanh(scores / soft_cap) - scores
    if alibi_slopes is not None:
        bias -= alibi_slopes[:, None, None] * distance
    bias.masked_fill_((distance < 0) | (distance >= (window or 1e9)), -torch.inf)
    if sinks is not None:
        keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
        bias = torch.cat([bias, sinks[:, None, None].expand(-1, len(distance), 1)], -1)
    return F.scaled_dot_product_attention(query, keys, values, bias).transpose(0, 1)


def error(output, expected):
    return ((output - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads_first": True},
        {"window": 20},
        {"soft_cap": 1.5},
        {"alibi_slopes": torch.linspace(0.01, 0.3, HEADS)},
        {"sinks": torch.linspace(-1, 4, HEADS)},
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_matches_the_reference(dtype, options):
    assert error(*attend(dtype, **options)) < TOLERANCE[dtype]


def test_scores_far_beyond_float16_stay_exact():
    assert error(*attend(torch.float16, magnitude=300.0)) < 1e-2


def test_the_tolerance_rejects_a_window_that_is_off_by_one():
    output, _ = attend(torch.bfloat16, window=21)
    assert (
        error(output, attend(torch.bfloat16, window=20)[1]) > TOLERANCE[torch.bfloat16]
    )
