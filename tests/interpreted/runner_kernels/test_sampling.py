from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.metrics import logits as metrics
from vllm.v1.worker.gpu.sample import (
    gumbel,
    logprob,
    min_p,
    output,
    prompt_logprob,
    trace_replay,
)
from vllm.v1.worker.gpu.sample.gumbel import (
    _log1p_neg_stable,
    murmur3_uniform32,
    murmur3_uniform64,
    tl_rand32,
)

from platform_plugins.kernels.runner import noise, sampling

from .batches import MAX_MODEL_LEN, MAX_NUM_REQS, NUM_DRAFTS, VOCAB_SIZE, Batch
from .oracle import compare, compare_runs, our_kernels


@triton.jit
def _noise_kernel(fp32, fp64, philox, seeds, positions, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    seed, pos = tl.load(seeds + row), tl.load(positions + row)
    token = tl.arange(0, WIDTH)
    uniform = murmur3_uniform32(seed, pos, token)
    tl.store(fp32 + row * WIDTH + token, -tl.log(-_log1p_neg_stable(uniform)))
    uniform = murmur3_uniform64(seed, pos, token)
    tl.store(fp64 + row * WIDTH + token, -tl.log(-tl.log(uniform)))
    tl.store(philox + row, tl_rand32(seed, pos, includes_zero=False))


def test_noise_is_vllms():
    seeds = torch.tensor([0, 1, -1, 2**63 - 1, -(2**63), 0x123456789ABCDEF])
    pos = torch.tensor([0, 1, 17, 2**20, 2**31 + 5, 2**33])
    width = 2**15
    fp32, philox = torch.empty(6, width), torch.empty(6)
    fp64 = fp32.double()
    _noise_kernel[(6,)](fp32, fp64, philox, seeds, pos, width)
    torch.testing.assert_close(noise.gumbel_noise(seeds, pos, width, False), fp32)
    torch.testing.assert_close(noise.gumbel_noise(seeds, pos, width, True), fp64)
    assert torch.equal(noise.philox_uniform(seeds, pos), philox)


@pytest.mark.parametrize(
    ("temperatures", "dtype", "apply_temperature", "use_fp64"),
    [
        ((0.0,), torch.float16, False, False),
        ((1.0,), torch.bfloat16, False, False),
        ((0.0, 0.7, 5.0), torch.float32, True, False),
        ((0.0, 0.7, 5.0), torch.float16, True, True),
    ],
)
def test_gumbel_sample(batch, temperatures, dtype, apply_temperature, use_fp64):
    batch.expanded_idx_mapping[2] = -1
    compare(
        gumbel,
        "gumbel_sample",
        (batch.logits / 3).to(dtype),
        batch.expanded_idx_mapping,
        batch.per_request(*temperatures),
        batch.seeds,
        batch.pos,
        apply_temperature=apply_temperature,
        is_drafting=False,
        use_fp64=use_fp64,
    )


@pytest.mark.parametrize("temperatures", [(1.0,), (0.0, 1.0)])
def test_gumbel_sample_from_few_tokens(batch, temperatures):
    logits = batch.logits.masked_fill(batch.logits < 6, -torch.inf) / 3
    logits[1] = -torch.inf
    assert logits.isfinite().any(0).sum() < VOCAB_SIZE // 2
    args = (batch.expanded_idx_mapping, batch.per_request(*temperatures), batch.seeds)
    compare(gumbel, "gumbel_sample", logits, *args, batch.pos, False, False)


def test_temperature(batch):
    temperature = batch.per_request(0.0, 1.0, 0.3, 2.0)
    args = (batch.logits, batch.expanded_idx_mapping, temperature)
    compare(gumbel, "apply_temperature", *args)


def test_min_p(batch):
    args = (batch.logits, batch.expanded_idx_mapping, batch.per_request(0.0, 0.05, 1.0))
    compare(min_p, "apply_min_p", *args)


@pytest.mark.parametrize("use_k", [False, True])
@pytest.mark.parametrize("use_p", [False, True])
@pytest.mark.parametrize("num_candidates", [4, 32, 512])
def test_top_k_top_p(batch, use_k, use_p, num_candidates, monkeypatch):
    monkeypatch.setattr(sampling, "_NUM_TOP_P_CANDIDATES", num_candidates)
    # The interpreter cannot run this kernel, so vLLM's PyTorch version is the oracle.
    rows = batch.expanded_idx_mapping
    k = batch.per_request(VOCAB_SIZE, 1, 20, VOCAB_SIZE, 6, 40)[rows] if use_k else None
    p = batch.per_request(1.0, 0.9, 1.0, 0.9, 0.8, 0.6)[rows] if use_p else None
    compare_runs(
        lambda: topk_topp_sampler.apply_top_k_top_p(batch.logits.clone(), k, p),
        topk_topp_sampler.apply_top_k_top_p_pytorch(batch.logits.clone(), k, p),
    )


@pytest.mark.parametrize("k", [None, torch.tensor([5, 5])])
def test_top_p_does_not_hide_a_nan_or_an_infinity(k):
    logits = 10 * torch.randn(2, 2000, generator=torch.Generator().manual_seed(0))
    logits[:, 9] = torch.tensor([torch.nan, torch.inf])
    with our_kernels():
        logits = topk_topp_sampler.apply_top_k_top_p(logits, k, torch.full((2,), 0.5))
    assert not logits.amax(1).isfinite().any()


def test_num_nans():
    # The interpreter has no libdevice, so it cannot run this kernel.
    logits = torch.tensor([[0, torch.inf], [torch.nan, 1], [torch.nan, torch.nan]])
    expected = torch.tensor([0, 1, 2], dtype=torch.int32)
    compare_runs(lambda: metrics.get_num_nans(logits), expected)


@pytest.mark.parametrize("num_logprobs", [0, 2, 7])
@pytest.mark.parametrize("max_requested", [0, 4])
def test_logprobs_and_ranks(num_logprobs, max_requested):
    batch = Batch("drafts")
    logits = batch.logits.half()
    logits[:, 50:60] = -torch.inf
    requested = SimpleNamespace(
        num_token_ids=SimpleNamespace(gpu=batch.per_request(0, 4, 1)),
        token_ids=SimpleNamespace(gpu=batch.distinct_tokens(5)),
    )
    sampled = batch.randint(0, 50, batch.num_logits).long()
    compare(
        logprob,
        "compute_topk_scores",
        logits,
        num_logprobs,
        sampled,
        logprob_token_ids_state=requested,
        expanded_idx_mapping=batch.expanded_idx_mapping,
        max_per_req_token_ids=max_requested,
    )


def test_prompt_logprobs_token_ids(batch):
    compare(
        prompt_logprob,
        "get_prompt_logprobs_token_ids",
        batch.num_tokens,
        batch.query_start_loc,
        batch.idx_mapping,
        batch.num_computed,
        batch.randint(0, VOCAB_SIZE, MAX_NUM_REQS, MAX_MODEL_LEN),
    )


def test_sampling_mask(batch):
    logits = batch.logits.masked_fill(batch.logits < 5, -torch.inf)
    logits[0, :2] = torch.tensor([torch.nan, torch.inf])
    num_sampled = batch.logits_per_req.clamp(max=3)
    num_sampled[1] = 0
    rows_per_request = 1 if batch.num_logits == batch.num_reqs else NUM_DRAFTS + 1

    def run():
        # Some rows keep more than 9 tokens, and are read from their bits.
        masks = output.SamplingMaskTensors.from_logits(
            logits, batch.cu_num_logits, num_sampled, 9, rows_per_request
        )
        lists = masks.tolists(num_sampled.numpy())
        return masks.counts, torch.tensor(lists.token_ids), torch.tensor(lists.offsets)

    compare_runs(run)


def test_trace_replay(batch):
    batch.idx_mapping[4] = -1
    compare(
        trace_replay,
        "apply_trace_tokens",
        batch.randint(100, 200, batch.num_reqs).long(),
        batch.idx_mapping,
        batch.randint(0, 99, MAX_NUM_REQS, MAX_MODEL_LEN),
        batch.per_request(30, 0, 4),
        batch.total_len,
        batch.prompt_len,
    )


@pytest.mark.parametrize("as_device", [False, True])
@pytest.mark.parametrize("temperature", [0.0, 0.8])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_row_with_no_finite_logit_gives_token_0(value, temperature, as_device):
    batch = Batch("decode")
    rows, logits = batch.idx_mapping, batch.logits
    temperature = batch.per_request(temperature)
    k, p = batch.per_request(5)[rows], batch.per_request(0.9)[rows]
    min_ps = batch.per_request(0.0, 0.1)
    logits[:2] = value
    with our_kernels(as_device):
        args = (rows, temperature, batch.seeds, batch.pos, False, False)
        assert gumbel.gumbel_sample(logits, *args).numpy()[:2].tolist() == [0, 0]
        gumbel.apply_temperature(logits, rows, temperature)
        min_p.apply_min_p(logits, rows, min_ps)
        logits = topk_topp_sampler.apply_top_k_top_p(logits, k, p)
        sampled = gumbel.gumbel_sample(logits, *args)
        token_ids = logprob.compute_topk_scores(logits, 3, sampled).logprob_token_ids
    assert ((token_ids >= 0) & (token_ids < VOCAB_SIZE)).all()
