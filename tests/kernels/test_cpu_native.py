"""The CPU's attention, small layers and row scan in C, for each width of vector."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import (
    torch_recurrent_gated_delta_rule,
)

from cpu_plugin.native import (
    attention,
    conformance,
    fused,
    gated_delta,
    library,
    row_scan,
)
from platform_plugins.kernels import row_scan as plain
from platform_plugins.kernels import torch_attention
from platform_plugins.kernels.attention_step import AttentionStep
from platform_plugins.kernels.conformance import scan
from platform_plugins.kernels.conformance.compare import TOLERANCES, compare
from platform_plugins.kernels.conformance.runner import Status, run_check
from platform_plugins.kernels.runner.sampling import argmax

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture(autouse=True, params=[None, "AVX2", "DEFAULT"])
def _capability(request, monkeypatch):
    """DEFAULT has no intrinsics, so it is the source that Arm compiles."""
    if request.param == "AVX2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this CPU's widest vectors are covered")
    built = library.Library(request.param)
    monkeypatch.setattr(library, "load", lambda: built)


def test_the_tables_pass():
    results = [run_check(check) for check in conformance.checks(torch.device("cpu"))]
    assert [r for r in results if r.status is Status.FAILED] == []
    skipped = {r.case.split()[0] for r in results if r.status is Status.UNSUPPORTED}
    assert skipped == {"window", "soft", "ALiBi", "float8"}


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_narrowing_is_torchs_own(dtype):
    """A norm of ones is its weight. These are every value, and each tie between two."""
    every = torch.arange(1 << 16).to(torch.int16).view(dtype).float()
    ties = every[:-1] / 2 + every[1:] / 2
    beyond = torch.tensor([65519.9, 65520, 1e-8, 3e-8, 3.4e38])
    weight = torch.cat((every, ties, ties.nextafter(every[1:]), beyond))
    output = fused.rms_norm(torch.ones(len(weight), dtype=dtype), weight, 0.0)
    torch.testing.assert_close(output, weight.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_swiglu_over_the_whole_range():
    gate = torch.linspace(-60, 100, 10_001)
    output = fused.swiglu(torch.cat((gate, torch.ones_like(gate))))
    exact = torch.nn.functional.silu(gate.double())
    torch.testing.assert_close(output.double(), exact, rtol=1e-6, atol=0)


def step_of(blocks, slots, seq_len=5):
    table = torch.tensor([blocks], dtype=torch.int32)
    return AttentionStep(3, [0, 3], [seq_len], table, torch.tensor(slots), False)


@each_dtype
def test_only_tokens_with_a_slot_are_written(dtype):
    key, value = torch.randn(4, 4, 32).to(dtype).chunk(2, dim=1)
    cache = torch.zeros(3, 4, 2, 64, dtype=dtype).transpose(1, 2)
    expected, step = cache.clone(), step_of([2, 1], [10, -1, 4])
    attention.Plan(step, cache, 4, None).write_cache(key, value, cache)
    plan = torch_attention.plan_step(step, expected, 4, None)
    torch_attention.write_cache(key[:3], value[:3], expected, plan)
    assert cache.any()
    assert torch.equal(cache, expected)


@pytest.mark.parametrize(
    "step",
    [
        step_of([2, 3], [0, 1, 2]),
        step_of([-1, 1], [0, 1, 2]),
        step_of([2, 1], [0, 1, 12]),
        step_of([2, 1], [0, 1, 2], seq_len=9),
    ],
)
def test_a_step_that_leaves_the_cache_never_reaches_c(step):
    with pytest.raises((IndexError, ValueError), match="block"):
        attention.Plan(step, torch.zeros(3, 2, 4, 64), 4, None)


def test_the_row_scan_passes_the_table():
    for check in scan.checks(torch.device("cpu"), row_scan.scan_rows):
        check.verify()


@each_dtype
@pytest.mark.parametrize("width", [5, 64, 1003])
@pytest.mark.parametrize("blank", [False, True])
def test_the_row_scan_is_the_plain_one(dtype, width, blank):
    padded = torch.randn(8, width + 3).to(dtype)
    padded[:, width:] = torch.nan
    logits = padded[:, :width]
    logits[1, -1], logits[2, 0], logits[3] = torch.nan, torch.inf, -torch.inf
    logits[4, :-1], logits[5, 1], logits[5, 2] = -torch.inf, torch.inf, torch.nan
    logits[6:] = torch.finfo(dtype).max
    logits[6, -1] = 1
    expected = logits.clone()
    states = row_scan.scan_rows(logits, blank, True)
    assert states.tolist() == [0, -1, -2, -3, 0, -1, 0, -4]
    assert torch.equal(states, plain.scan_rows(expected, blank, True))
    torch.testing.assert_close(logits, expected, rtol=0, atol=0, equal_nan=True)
    assert padded[:, width:].isnan().all()


@each_dtype
@pytest.mark.parametrize("width", [5, 1003, 4099])
def test_the_row_scan_reads_the_raw_row_and_blanks_the_processed(dtype, width):
    raw = torch.randn(7, width + 3).to(dtype)[:, :width]
    likeliest = [0, width // 2, width - 1]
    raw[[0, 1, 2], likeliest] = 9
    raw[3, -1], raw[4] = torch.nan, 1
    processed = raw.float() / 0.7
    processed[1, likeliest[1]], processed[5] = -torch.inf, -torch.inf
    processed[6, 0] = torch.inf
    expected = processed.clone()
    flags = row_scan.scan_rows(processed, True, True, raw, True)
    assert torch.equal(flags[3:], plain.scan_rows(expected, True, True, raw, True)[3:])
    assert torch.equal(processed, expected)
    readings = [plain.Reading.of(flag) for flag in flags[:3].tolist()]
    assert [reading.token for reading in readings] == likeliest
    logprobs = raw[:3].float().log_softmax(-1).amax(-1).tolist()
    assert [r.logprob for r in readings] == pytest.approx(logprobs, abs=0.07)


@pytest.mark.parametrize("width", [100, 1024, 50257])
def test_argmax_takes_the_same_of_ties_and_nans(width):
    logits = torch.randn(6, width).round().half()
    logits[1], logits[2, -1] = -torch.inf, 99
    logits[3, [width // 2, -1]] = logits[4, -1] = torch.nan
    assert torch.equal(argmax(logits), logits.argmax(1))


def delta_layer(taps):
    """One key head of 32, and two value heads of 16."""
    torch.manual_seed(taps)
    weights = torch.randn(96, taps), torch.randn(2), torch.randn(2)
    pools = torch.randn(3, taps - 1, 96), torch.randn(3, 2, 16, 32)
    inputs = [torch.randn(9, width) for width in (96, 2, 2)]
    return gated_delta.Layer(*weights, 1.0, *pools), inputs, torch.zeros(9, 2, 16)


@pytest.mark.parametrize("taps", [2, 4])
@pytest.mark.parametrize("write", [None, 1, 2])
def test_the_gated_delta_rule_is_transformers(taps, write):
    layer, (qkv, b, a), output = delta_layer(taps)
    windows, states = layer.windows.clone(), layer.states.clone()
    history = torch.cat([windows[1], qkv])
    mixed = F.silu(F.conv1d(history.T, layer.taps[:, None], groups=96)).T
    query, key, value = mixed[None].split(32, -1)
    expected, last = torch_recurrent_gated_delta_rule(
        *(x[:, :, None].expand(-1, -1, 2, -1) for x in (query, key)),
        value.unflatten(-1, (2, 16)),
        g=-layer.a_log.exp() * F.softplus(a + layer.dt_bias)[None],
        beta=b.sigmoid()[None],
        initial_state=states[1:2].mT.clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    if write:
        windows[write], states[write] = history[9:], last[0].mT
    blocks = torch.tensor([1]), write and torch.tensor([write])
    gated_delta.advance(layer, [qkv, b, a], output, torch.arange(9)[None], *blocks)
    torch.testing.assert_close(output, expected[0])
    torch.testing.assert_close((layer.windows, layer.states), (windows, states))


@pytest.mark.parametrize(("token", "block"), [(9, 0), (0, 3), (0, -1)])
def test_the_gated_delta_rule_checks_its_indices(token, block):
    tokens, blocks = torch.tensor([[token]]), torch.tensor([block])
    with pytest.raises(IndexError):
        gated_delta.advance(*delta_layer(4), tokens, None, blocks)


@each_dtype
@pytest.mark.parametrize("num_kv_heads", [1, 4])
def test_an_encoders_tokens_see_their_whole_request_and_no_other(dtype, num_kv_heads):
    torch.manual_seed(0)
    starts = [0, 1, 1, 4, 9, 80, 113]
    query = torch.randn(113, 4, 32).to(dtype)
    key, value = torch.randn(2, 113, num_kv_heads, 32).to(dtype)
    value[4:9], output = torch.nan, torch.zeros_like(query)
    step = AttentionStep(113, starts, [], torch.empty(0), torch.empty(0), True)
    attention.attend_to_whole_requests(query, key, value, step, output, 0.3)
    exact = conformance.encoder_reference(query, key, value, starts, 0.3)
    compare(output.double(), exact, TOLERANCES[dtype])


def test_the_encoders_check_rejects_a_causal_mask(monkeypatch):
    spans = attention._spans
    monkeypatch.setattr(attention, "_spans", lambda *given: spans(*given[:-1], True))
    check = conformance.encoder_check(32, 2, 2, torch.bfloat16)
    assert "relative error" in run_check(check).reason
