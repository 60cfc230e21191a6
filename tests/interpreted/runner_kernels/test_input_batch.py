from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.mm.rope import RopeState
from vllm.v1.worker.gpu.model_states import prompt_embeds
from vllm.v1.worker.gpu.model_states.prompt_embeds import PromptEmbedsState

from .batches import (
    MAX_MODEL_LEN,
    MAX_NUM_REQS,
    MAX_NUM_TOKENS,
    NUM_DRAFTS,
    VOCAB_SIZE,
    Batch,
    ints,
)
from .oracle import build, compare, compare_runs, our_kernels

CPU = torch.device("cpu")


def padded(query_start_loc):
    return torch.cat((query_start_loc, query_start_loc[-1:].repeat(2)))


@pytest.mark.parametrize("num_lookahead", [1, 5])
def test_prefill_inputs(batch, num_lookahead):
    compare(
        input_batch,
        "prepare_prefill_inputs",
        batch.randint(100, 200, MAX_NUM_TOKENS),
        batch.randint(100, 200, num_lookahead, MAX_NUM_REQS),
        batch.idx_mapping,
        padded(batch.query_start_loc),
        batch.randint(1, 100, MAX_NUM_REQS, MAX_MODEL_LEN),
        batch.prefill_len,
        batch.num_computed,
    )


def test_positions_and_seq_lens(batch):
    compare(
        input_batch,
        "prepare_pos_seq_lens",
        batch.idx_mapping,
        padded(batch.query_start_loc),
        batch.num_computed,
        batch.randint(100, 200, MAX_NUM_TOKENS).long(),
        batch.randint(100, 200, MAX_NUM_REQS),
    )


def combine_args(batch, draft_tokens):
    return (
        batch.randint(100, 200, MAX_NUM_TOKENS),
        batch.idx_mapping,
        batch.randint(1, 100, MAX_NUM_REQS, 1).long(),
        padded(batch.query_start_loc),
        batch.seq_lens,
        batch.prefill_len,
        draft_tokens,
        batch.cu_num_logits,
        batch.num_logits,
    )


@pytest.mark.parametrize("num_new_sampled", [0, 1])
def test_sampled_and_draft_tokens(batch, num_new_sampled):
    drafts = batch.randint(1, 100, MAX_NUM_REQS, NUM_DRAFTS + 1).long()
    args = (*combine_args(batch, drafts), num_new_sampled)
    compare(input_batch, "combine_sampled_and_draft_tokens", *args)


def test_placeholder_drafts_do_not_reach_the_embedding():
    args = combine_args(Batch("drafts"), torch.full((MAX_NUM_REQS, NUM_DRAFTS), -1))
    input_ids = args[0]
    input_batch.combine_sampled_and_draft_tokens(*args)
    assert input_ids.min() == -1
    with our_kernels():
        input_batch.combine_sampled_and_draft_tokens(*args)
    assert input_ids.min() == 0


def test_expand_idx_mapping(batch):
    args = (batch.idx_mapping, batch.num_logits, batch.cu_num_logits, NUM_DRAFTS + 1)
    compare(input_batch, "expand_idx_mapping", *args)


def test_num_sampled_and_rejected(batch):
    compare(
        input_batch,
        "get_num_sampled_and_rejected",
        batch.logits_per_req.clamp(max=2),
        batch.seq_lens,
        batch.cu_num_logits,
        batch.idx_mapping,
        batch.prefill_len,
    )


@pytest.mark.parametrize("case", ["one-each", "ragged", "pipeline"])
def test_post_update(batch, case):
    n = batch.num_reqs
    is_pipeline = case == "pipeline"
    num_sampled = ints([1] * n if case == "one-each" else [1, 0, 4, 3, 0, 2])
    sampled = batch.randint(0, 3, n, NUM_DRAFTS + 1).long()
    sampled[torch.arange(NUM_DRAFTS + 1) >= num_sampled[:, None]] = -(2**40)
    idx_mapping = batch.idx_mapping.clone()
    if is_pipeline:
        # Skipped rows must not disturb slot 0, where their reads are sent.
        idx_mapping = torch.tensor([-1, 3, 0, -1, 5, MAX_NUM_REQS - 1])
    compare(
        input_batch,
        "post_update",
        idx_mapping,
        batch.num_computed,
        batch.randint(100, 200, MAX_NUM_REQS, 1).long(),
        None if is_pipeline else batch.randint(0, 3, MAX_NUM_REQS, VOCAB_SIZE),
        sampled,
        num_sampled,
        batch.randint(0, 3, n),
        None if is_pipeline else padded(batch.query_start_loc),
        batch.all_token_ids + 10,
        batch.total_len,
        batch.randint(0, 99, n, NUM_DRAFTS).long() if is_pipeline else None,
        batch.randint(0, 99, MAX_NUM_REQS, NUM_DRAFTS).long(),
    )


@pytest.mark.parametrize(
    ("length", "num_sampled", "row"), [(3, 3, [0, 0, 0, 7]), (4, 1, [0, 0, 0, 0])]
)
def test_post_update_stops_at_the_end_of_a_row(length, num_sampled, row):
    # vLLM's kernel would write into the next request's row.
    all_token_ids = torch.zeros(2, 4, dtype=torch.int32)
    with our_kernels():
        input_batch.post_update(
            torch.tensor([0]),
            ints([0, 0]),
            torch.zeros(2, 1, dtype=torch.int64),
            None,
            torch.tensor([[7, 8, 9]]),
            ints([num_sampled]),
            ints([0]),
            None,
            all_token_ids,
            ints([length, 0]),
        )
    assert all_token_ids.tolist() == [row, [0, 0, 0, 0]]


def test_post_update_num_computed_tokens(batch):
    args = (batch.idx_mapping, batch.num_computed, padded(batch.query_start_loc))
    compare(input_batch, "post_update_num_computed_tokens", *args)


def test_rope_positions(batch):
    prefill_positions = batch.randint(0, 99, MAX_NUM_REQS * 3, MAX_MODEL_LEN)
    delta = batch.randint(-5, 5, MAX_NUM_REQS)
    positions = torch.nn.functional.pad(batch.positions, (0, 3), value=999)

    def run():
        state = RopeState(3, MAX_NUM_REQS, MAX_NUM_TOKENS, MAX_MODEL_LEN, CPU)
        state.prefill_positions.gpu.copy_(prefill_positions)
        state.prefill_delta.gpu.copy_(delta)
        state.prepare_positions(
            batch.idx_mapping, batch.query_start_loc, batch.prefill_len, positions
        )
        return state.positions

    compare_runs(run)


def test_prompt_embeds(monkeypatch):
    monkeypatch.setattr(prompt_embeds, "is_pin_memory_available", bool, raising=False)
    monkeypatch.setattr(torch, "Event", Mock)
    batch = Batch("drafts")
    slots = batch.idx_mapping.tolist()
    requests = [
        SimpleNamespace(
            req_id=str(row),
            prompt_embeds_offset=0,
            prompt_embeds=None if row == 4 else batch.randn(length, 8),
            prompt_is_token_ids=[i % 2 for i in range(length)] if row == 1 else None,
        )
        for row, length in enumerate(batch.prefill_len[slots].tolist())
    ]
    inputs = SimpleNamespace(
        req_ids=[request.req_id for request in requests],
        num_reqs=batch.num_reqs,
        idx_mapping=batch.idx_mapping,
        idx_mapping_np=batch.idx_mapping.numpy(),
        query_start_loc=batch.query_start_loc,
        query_start_loc_np=batch.query_start_loc.numpy(),
        num_scheduled_tokens=batch.query_len.numpy(),
        num_computed_tokens_np=batch.num_computed[slots].numpy(),
    )

    def run():
        state = build(
            PromptEmbedsState,
            max_num_reqs=MAX_NUM_REQS,
            hidden_size=8,
            dtype=torch.float32,
            device=CPU,
            free_after_prefill=False,
        )
        for slot, request in zip(slots, requests, strict=True):
            state.add_request(slot, request)
        state.apply_staged_writes()
        inputs_embeds = torch.zeros(MAX_NUM_TOKENS, 8)
        state.apply(inputs, batch.num_computed, inputs_embeds)
        return inputs_embeds

    assert compare_runs(run).any(1).sum() == 5 + 2 + 1
