"""Holds the sampler and the runner's kernels on a device to their results on the host.

The host's results are in turn held to vLLM's Triton kernels by our tests.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from platform_plugins.kernels import pools
from platform_plugins.kernels.conformance.runner import Check, Mismatch, Verified
from platform_plugins.kernels.runner import (
    block_tables,
    input_batch,
    logits_processing,
    logprobs,
    noise,
    sampling,
    speculation,
    staged_writes,
)

Call = tuple[Callable[..., Any], *tuple[Any, ...]]
_VOCABULARY, _WORDS, _SLOTS, _LENGTH = 152_064, 4752, 6, 64


def checks(device: torch.device, top_k_top_p: Callable[..., Tensor]) -> list[Check]:
    runs = {
        (name, call[0].__name__): partial(_verify, call, device)
        for name, calls in (("sampler", _sampler()), ("runner", _runner()))
        for call in calls
    }
    runs["sampler", "top-k and top-p"] = partial(_verify_cut, top_k_top_p, device)
    return [
        Check("steps", *key, torch.float32, device, run) for key, run in runs.items()
    ]


def _verify(call: Call, device: torch.device) -> Verified:
    """Compares what a kernel returns, and what it leaves in its arguments."""
    kernel, *arguments = call
    results = []
    for place in (torch.device("cpu"), device):
        sent = tree_map_only(
            Tensor, partial(Tensor.to, device=place, copy=True), arguments
        )
        launch = partial(kernel, *sent)
        results.append([x for x in tree_leaves((launch(), sent)) if torch.is_tensor(x)])
    for expected, actual in zip(*results, strict=True):
        slack = 1e-4 if expected.is_floating_point() else 0
        same = torch.isclose(actual.cpu().double(), expected.double(), slack, slack)
        if wrong := int((~same).sum()):
            raise Mismatch(f"{wrong} of {same.numel()} values differ from the host's")
    return Verified(0.0, launch)


def _verify_cut(top_k_top_p: Callable[..., Tensor], device: torch.device) -> Verified:
    # The token of rank r has probability 2 ** -(r + 1).
    ranks = torch.randperm(_VOCABULARY, generator=torch.Generator().manual_seed(0))
    logits = (ranks * -torch.tensor(2.0).log()).repeat(4, 1)
    k, p = _int(3, _VOCABULARY, 2, 1), torch.tensor([1.0, 0.9, 0.6, 0.01])
    launch = partial(top_k_top_p, *(x.to(device) for x in (logits, k, p)))
    kept = ranks < _int(3, 4, 1, 1)[:, None]
    if not torch.equal(launch().cpu(), logits.masked_fill(~kept, -torch.inf)):
        raise Mismatch("kept the wrong tokens")
    return Verified(0.0, launch)


def _int(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


class _Batch:
    """Three requests out of order: a prefill, a decode, and a decode with drafts."""

    def __init__(self) -> None:
        self._random = torch.Generator().manual_seed(0)
        self.requests, self.expanded = _int(4, 0, 2), _int(4, 0, 2, 2, 2)
        self.query_starts, self.logit_starts = _int(0, 9, 10, 13), _int(0, 1, 2, 5)
        self.local_positions = _int(0, 0, 0, 1, 2)
        self.computed, self.prefill = _int(30, 0, 20, 0, 5, 0), _int(8, 0, 9, 0, 40, 0)
        self.total, self.seq_lens = _int(31, 0, 21, 0, 40, 0), _int(14, 31, 23)
        self.positions = torch.tensor([13, 30, 20, 21, 22])
        # Few tokens, so that they repeat, and large ones, which 16 bits would not hold.
        self.history = self.draw(3, _SLOTS, _LENGTH) + 140_000
        self.inputs = self.draw(3, 16) + 140_000
        self.logits = torch.randn(5, _VOCABULARY, generator=self._random) * 3

    def draw(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self._random).int()


def _sampler() -> list[Call]:
    b = _Batch()
    logits, rows, tokens = b.logits, b.expanded, b.inputs[:5]
    temperature = torch.tensor([0.0, 1, 0.7, 1, 1.3, 1])
    seeds = torch.tensor([-(2**63), 1, 2**63 - 1, 3, -(3**39), 5])
    bits, counts = b.draw(2**32, _SLOTS, _WORDS), b.draw(2, _SLOTS, _VOCABULARY)
    listed, sizes = b.draw(_VOCABULARY, _SLOTS, 8), _int(3, 0, 0, 0, 8, 0)
    biases = (sizes, listed, torch.ones(_SLOTS, 8))
    stops = (b.total + 2, sizes // 2, sizes, listed)
    words = (b.history[:, :8], torch.arange(0, 8, 2).repeat(_SLOTS, 1), b.total * 0 + 3)
    history = (b.history, b.prefill, b.total, tokens, b.local_positions)
    penalties = (temperature + 1, temperature, temperature / 2, bits, counts)
    drafts = logits.argmax(1).roll(1).int()
    draws = (b.positions, b.requests, rows, b.local_positions, temperature, seeds)
    edit = logits_processing
    return [
        (noise.gumbel_noise, seeds[:5], b.positions, _VOCABULARY, False),
        (noise.philox_uniform, seeds[:5], b.positions),
        (sampling.gumbel_sample, logits, rows, temperature, seeds, b.positions, 1, 0),
        (sampling.apply_min_p, logits, rows, temperature / 4),
        (edit.apply_grammar_bitmask, logits, _int(0, 9), b.logit_starts, bits[:2], 4),
        (
            edit.apply_logit_bias,
            logits,
            rows,
            b.positions,
            sizes,
            listed,
            *biases,
            *stops,
        ),
        (edit.apply_bad_words, logits, rows, *words, *history, 3),
        (edit.bincount, b.requests, b.history, b.prefill, b.total, bits, counts, 40),
        (edit.apply_penalties, logits, rows, tokens, b.local_positions, *penalties),
        (logprobs.compute_token_logprobs, logits, listed[:5]),
        (logprobs.compute_ranks, logits, tokens),
        (speculation.rejection_sample, logits, None, drafts, b.logit_starts, *draws, 2),
    ]


def _runner() -> list[Call]:
    b = _Batch()
    batch, last = (b.requests, b.query_starts), b.history[:, :1].long()
    table, positions = b.draw(100_000, _SLOTS, 8), torch.zeros(16, dtype=torch.int64)
    accepted, drafts = _int(0, 1, 2), b.history[:, :3].long()
    state = (b.history, b.prefill, b.computed)
    counts = torch.zeros(_SLOTS, _VOCABULARY, dtype=torch.int32)
    sampled = (counts, drafts[:3], accepted, _int(0, 0, 1), b.query_starts)
    layout = (b.query_starts, b.seq_lens, b.prefill, drafts, b.logit_starts, 5)
    pool = b.logits[:, :768].reshape(5, 2, 384).half()
    return [
        (input_batch.prepare_prefill_inputs, b.inputs, b.total[None], *batch, *state),
        (input_batch.prepare_pos_seq_lens, *batch, b.computed, positions, b.total),
        (
            input_batch.combine_sampled_and_draft_tokens,
            b.inputs,
            b.requests,
            last,
            *layout,
        ),
        (input_batch.expand_idx_mapping, b.requests, 5, b.logit_starts, 3),
        (
            input_batch.post_update,
            b.requests,
            b.computed,
            last,
            *sampled,
            b.history,
            b.total,
        ),
        (
            block_tables.gather_block_table,
            table,
            table,
            b.requests,
            b.total // 8,
            5,
            None,
        ),
        (block_tables.token_requests, *batch, 16),
        (block_tables.compute_slot_mapping, table, 128, b.expanded, b.positions * 30),
        (
            staged_writes.apply_write,
            b.history,
            _LENGTH,
            b.requests,
            accepted,
            b.inputs[:13],
            b.query_starts[1:],
        ),
        (
            speculation.propose_ngram_drafts,
            b.history,
            b.requests,
            b.total,
            accepted,
            last,
            1,
            3,
            2,
        ),
        (pools.zero_blocks, pool, b.requests.long()),
    ]
