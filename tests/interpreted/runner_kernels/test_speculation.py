from types import SimpleNamespace

import pytest
import torch
from vllm.v1.worker.gpu.sample import trace_replay
from vllm.v1.worker.gpu.spec_decode import rejection_sampler, rejection_sampler_utils
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

from .batches import MAX_MODEL_LEN, MAX_NUM_REQS, NUM_DRAFTS, VOCAB_SIZE, Batch, ints
from .oracle import compare, compare_runs, our_kernels


@pytest.mark.parametrize(("min_n", "max_n"), [(1, 1), (1, 4), (3, 5)])
def test_ngram_drafts(batch, min_n, max_n):
    config = SimpleNamespace(
        speculative_config=SimpleNamespace(
            prompt_lookup_min=min_n,
            prompt_lookup_max=max_n,
            num_speculative_tokens=NUM_DRAFTS,
        ),
        scheduler_config=SimpleNamespace(max_num_seqs=MAX_NUM_REQS),
        model_config=SimpleNamespace(max_model_len=MAX_MODEL_LEN),
    )
    batch.total_len[batch.idx_mapping[0]] = 2
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=batch.all_token_ids),
        total_len=SimpleNamespace(gpu=batch.total_len),
    )
    inputs = SimpleNamespace(
        num_reqs=batch.num_reqs,
        idx_mapping=batch.idx_mapping,
        seq_lens_cpu_upper_bound=batch.total_len[batch.idx_mapping] - 1,
    )
    num_sampled = ints([1, 0, 1, 2, 1, 4])
    last_sampled = batch.randint(100, 200, MAX_NUM_REQS, 1).long()

    def run():
        speculator = NgramGPUSpeculator(config, torch.device("cpu"), states)
        args = (inputs, *[None] * 4, num_sampled, None, last_sampled, *[None] * 3)
        return (
            speculator.propose(*args, dummy_run=True).clone(),
            speculator.propose(*args, num_speculative_tokens=NUM_DRAFTS),
        )

    _, drafts = compare_runs(run)
    assert (drafts < 100).any()


def test_gather_draft_sampled(batch):
    compare(
        rejection_sampler,
        "gather_draft_sampled",
        batch.randint(0, VOCAB_SIZE, batch.num_tokens),
        batch.positions,
        batch.logits_indices,
        batch.expanded_idx_mapping,
        batch.local_pos,
        batch.prefill_len,
    )


def verify(batch, temperature, draft_logits=None, **options):
    return rejection_sampler_utils.rejection_sample(
        batch.logits,
        draft_logits,
        batch.input_ids,
        batch.cu_num_logits,
        batch.pos,
        batch.idx_mapping,
        batch.expanded_idx_mapping,
        batch.local_pos,
        temperature,
        batch.seeds,
        NUM_DRAFTS,
        **options,
    )


@pytest.mark.parametrize("use_fp64", [False, True])
@pytest.mark.parametrize("temperatures", [(0.0,), (1.0,), (0.0, 1.0), (1.0, 0.0)])
def test_rejection_sample(temperatures, use_fp64):
    batch = Batch(f"drafts-{temperatures}-{use_fp64}")
    # Mostly likely drafts, so that runs of every length are accepted.
    batch.input_ids[1:] = (batch.logits + batch.randn(VOCAB_SIZE) / 2).argmax(1)[:-1]
    batch.input_ids[batch.cu_num_logits[2] + 1] = -1
    batch.logits *= 2
    # The last request's first draft is certain.
    row = batch.cu_num_logits[-2]
    batch.logits[row, batch.input_ids[row + 1]] = 1000
    temperature = batch.per_request(*temperatures)

    def run():
        sampled, num_sampled = verify(batch, temperature, use_fp64=use_fp64)
        counts = torch.arange(NUM_DRAFTS + 1) < num_sampled[:, None]
        return sampled * counts, num_sampled

    _, num_sampled = compare_runs(run)
    assert num_sampled[2] == 1
    assert num_sampled.max() > 1


def test_rejection_sampling_keeps_the_distribution():
    n = 20_000
    probs = torch.tensor([0.5, 0.3, 0.2, 0.0])
    with our_kernels():
        sampled, num_sampled = rejection_sampler_utils.rejection_sample(
            probs.log().repeat(2 * n, 1),
            None,
            ints([0, 1]).repeat(n),
            torch.arange(n + 1).int() * 2,
            torch.tensor([5, 6]).repeat(n),
            torch.arange(n),
            torch.arange(n).repeat_interleave(2),
            ints([0, 1]).repeat(n),
            torch.ones(n),
            torch.arange(n),
            1,
        )
    # 0.015 is four standard deviations.
    frequencies = sampled[:, 0].bincount(minlength=4) / n
    torch.testing.assert_close(frequencies, probs, atol=0.015, rtol=0)
    assert torch.equal(num_sampled == 2, sampled[:, 0] == 1)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_rejection_sample_survives_rows_with_no_finite_logit(value, temperature):
    batch = Batch("drafts")
    batch.logits.fill_(value)
    with our_kernels():
        sampled, _ = verify(batch, batch.per_request(temperature))
    assert ((sampled >= 0) & (sampled < VOCAB_SIZE)).all()


def test_flatten_sampled(batch):
    sampled = batch.randint(1, VOCAB_SIZE, batch.num_reqs, NUM_DRAFTS + 1).long()
    num_sampled = batch.logits_per_req.clamp(max=2)

    def run():
        flat = torch.zeros(batch.num_logits, dtype=torch.int64)
        rejection_sampler._flatten_sampled_kernel[(batch.num_reqs,)](
            flat, sampled, sampled.stride(0), num_sampled, batch.cu_num_logits
        )
        return flat

    compare_runs(run)


@pytest.mark.parametrize("num_left", [0, 2, 9])
def test_trace_replay_over_drafts(batch, num_left):
    compare(
        trace_replay,
        "apply_trace_tokens_to_verified",
        batch.randint(100, 200, batch.num_reqs, NUM_DRAFTS + 1).long(),
        batch.logits_per_req,
        # Mostly 1, like the trace, so that several drafts in a row follow it.
        batch.randint(0, 6, batch.num_logits).clamp(max=1),
        batch.cu_num_logits,
        batch.idx_mapping,
        batch.randint(0, 6, MAX_NUM_REQS, MAX_MODEL_LEN).clamp(max=1),
        batch.total_len - batch.prompt_len + num_left,
        batch.total_len,
        batch.prompt_len,
    )
