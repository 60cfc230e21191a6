from types import SimpleNamespace

import pytest
import torch
from vllm.v1.worker.gpu.sample import (
    bad_words,
    logit_bias,
    penalties,
    thinking_budget,
)
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from .batches import (
    MAX_NUM_REQS,
    NUM_COMMON_TOKENS,
    NUM_DRAFTS,
    VOCAB_SIZE,
    cumulative,
    ints,
)
from .oracle import build, compare, compare_runs

NUM_WORDS = -(-VOCAB_SIZE // 32)


def random_words(batch, *shape):
    return batch.randint(-(2**31), 2**31, *shape, NUM_WORDS)


def test_grammar_bitmask(batch):
    stride = NUM_DRAFTS + 1
    bitmask = random_words(batch, 3 * stride).numpy()
    inputs = SimpleNamespace(req_ids=list("abcdef"), cu_num_logits=batch.cu_num_logits)

    def run():
        logits = batch.logits.clone()
        worker = build(
            StructuredOutputsWorker,
            max_num_logits=64,
            vocab_size=VOCAB_SIZE,
            device=logits.device,
            mask_stride=stride,
        )
        worker.apply_grammar_bitmask(logits, inputs, ["f", "a", "c"], bitmask)
        return logits

    assert compare_runs(run).isinf().any()


@pytest.mark.parametrize("restore", [False, True])
def test_allowed_tokens_bias_and_min_tokens(batch, restore):
    allowed = batch.distinct_tokens(8)
    # The stop tokens cover all that is allowed for requests that allow up to 3.
    stops = allowed[:, :4].contiguous()
    min_lens = batch.total_len + batch.per_request(9, 9, 9, 2, 0, 9)
    _, (logits, *_) = compare(
        logit_bias,
        "apply_logit_bias",
        batch.logits,
        batch.expanded_idx_mapping,
        batch.pos,
        batch.per_request(2, 3, 8, 0, 0, 0),
        allowed,
        batch.per_request(0, 5, 8, 1),
        allowed.flip(1),
        batch.randn(MAX_NUM_REQS, 8),
        min_lens,
        batch.per_request(3, 4, 2, 4, 4, 0),
        batch.per_request(1, 0, 1),
        stops,
        restore,
    )
    assert logits[0].isfinite().any() == restore


def test_bad_words(batch):
    lengths = batch.randint(1, 5, MAX_NUM_REQS, 10)
    offsets = torch.stack([cumulative(row) for row in lengths])
    tokens = batch.randint(0, NUM_COMMON_TOKENS, MAX_NUM_REQS, 40)
    # Each word ends in a token of its own, so that every match shows.
    tokens.scatter_(1, offsets[:, 1:].long() - 1, batch.distinct_tokens(10))
    _, (logits, *_) = compare(
        bad_words,
        "apply_bad_words",
        batch.logits,
        batch.expanded_idx_mapping,
        tokens,
        offsets,
        batch.per_request(9, 0, 9, 4, 1, 9),
        batch.all_token_ids,
        batch.prompt_len,
        batch.total_len,
        batch.input_ids,
        batch.local_pos,
        9,
    )
    assert logits.isinf().any()


def test_bincount(batch):
    all_token_ids = batch.randint(0, VOCAB_SIZE, *batch.all_token_ids.shape)
    all_token_ids[:, ::3] = 31
    compare(
        penalties,
        "bincount",
        batch.idx_mapping,
        all_token_ids,
        batch.prompt_len,
        batch.total_len,
        random_words(batch, MAX_NUM_REQS),
        batch.randint(0, 9, MAX_NUM_REQS, VOCAB_SIZE),
        int(batch.total_len.max()),
    )


def test_penalties(batch):
    batch.input_ids[-2] = -1
    batch.logits[:, 7] = -torch.inf
    compare(
        penalties,
        "apply_penalties",
        batch.logits,
        batch.expanded_idx_mapping,
        batch.input_ids,
        batch.local_pos,
        batch.per_request(1.0, 1.3, 1.0, 0.7, 1.0, 2.0),
        batch.per_request(0.0, 0.0, 0.5, -0.4, 0.0, 1.0),
        batch.per_request(0.0, 0.0, 0.0, 0.3, -1.0, 2.0),
        random_words(batch, MAX_NUM_REQS),
        batch.randint(-3, 3, MAX_NUM_REQS, VOCAB_SIZE).clamp(min=0),
    )


@pytest.mark.parametrize(
    "markers", [([0], [1], [1]), ([0, 1], [2, 2], [1, 0, 2]), ([2], [1, 0, 1], [0, 0])]
)
def test_thinking_budget(batch, markers):
    budget = batch.per_request(0, 4, 1, 2, -1, 0)

    def run():
        caches = [ints([value] * MAX_NUM_REQS) for value in (-1, -1, 0)]
        steps = []
        # A first scan, two that resume it, and one after the sequences shrank.
        for growth in (0, 1, 5, -3):
            steps.append(batch.logits.clone())
            thinking_budget.apply_thinking_budget(
                steps[-1],
                batch.idx_mapping,
                batch.expanded_idx_mapping,
                budget,
                batch.all_token_ids,
                batch.total_len + growth,
                batch.input_ids,
                batch.local_pos,
                *caches,
                *map(ints, markers),
            )
        return torch.stack(steps), caches

    logits, _ = compare_runs(run)
    assert logits.max() == 1e9
