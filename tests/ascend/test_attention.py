"""ASCEND_PAGED on the simulated device, and what the simulator refuses."""

from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
import torch_npu
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheTensor,
    compute_layout_strides,
    create_kv_cache_views,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from ascend_plugin.attention import conformance, fused, layer, plan
from ascend_plugin.attention.backend import AscendAttentionBackend
from ascend_plugin.attention.conformance import ASCEND_PAGED, CASES
from ascend_plugin.attention.in_flight import InFlight
from ascend_plugin.attention.layer import PagedAttention
from platform_plugins.attention import check
from platform_plugins.attention.step_builder import AttentionStepBuilder
from platform_plugins.kernels.conformance import check_attention
from platform_plugins.kernels.conformance.attention import TORCH_PAGED, make_check
from platform_plugins.kernels.conformance.compare import TOLERANCES, compare
from platform_plugins.kernels.conformance.runner import Status, run_check
from tests.support.npu import counts

NPU = torch.device("npu", 0)
ATTEND, WRITE = "npu_fused_infer_attention_score", "npu_scatter_pa_kv_cache"
BY_NAME = {case.name: case for case in CASES}


def run(name, dtype=torch.float16, kernel=ASCEND_PAGED, **changes):
    return run_check(make_check(kernel, replace(BY_NAME[name], **changes), dtype, NPU))


def alter(monkeypatch, operator, change):
    """Lets `change` edit the arguments of each call to the operator."""
    owner = torch_npu
    if operator == "npu_fused_infer_attention_score":
        owner, operator = getattr(torch_npu, operator), "out"
    real = getattr(owner, operator)

    def altered(*args, **kwargs):
        args = list(args)
        change(args, kwargs)
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, operator, altered)


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On a busy machine, threads that wait for each other make small ops crawl."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(layer.logger, "warning", lambda _, need: seen.append(need))
    layer.log_fallback.cache_clear()
    return seen


def assert_conforms(case, dtype):
    counts.clear()
    result = run(case.name, dtype)
    if case.cache_dtype or case.sinks or case.name == "rows with no key":
        assert result.status is Status.UNSUPPORTED
        return
    assert result.status is Status.PASSED, result.traceback or result.reason
    falls_back = case.soft_cap or case.alibi or case.head_size > 256
    assert counts[ATTEND] == counts[WRITE] == (0 if falls_back else 1)


@pytest.mark.parametrize("name", BY_NAME)
def test_the_table(name):
    assert_conforms(BY_NAME[name], torch.bfloat16)


@pytest.mark.parametrize("name", BY_NAME)
def test_the_table_with_delayed_launches(name, delayed_launches):
    assert_conforms(BY_NAME[name], torch.float16)


def test_selftest_gets_every_case():
    assert {check.case for check in conformance.checks(NPU)} == set(BY_NAME)
    assert len(BY_NAME) == len(CASES)


@pytest.mark.parametrize(
    "name", ["mixed batch", "window and sinks", "window over NaN", "ALiBi"]
)
def test_torch_paged_runs_on_the_device(name):
    result = run(name, torch.float32, TORCH_PAGED, block_size=16)
    assert result.status is Status.PASSED, result.traceback or result.reason


@pytest.mark.parametrize(
    ("changes", "need"),
    [
        ({"soft_cap": 1.5, "head_size": 80, "sliding_window": 9}, "a soft cap"),
        ({"alibi": True}, "ALiBi"),
        ({"num_heads": 2, "head_size": 256}, "ungrouped heads wider than 128"),
        ({"num_heads": 130}, "more than 64 heads for each KV head"),
    ],
)
def test_a_layer_beyond_the_limits_falls_back_and_says_so(changes, need, warnings):
    counts.clear()
    assert run("NaN in unused slots, mixed", **changes).status is Status.PASSED
    assert not counts[ATTEND]
    assert warnings == [need]


def test_a_step_beyond_the_decode_limit_falls_back(monkeypatch, warnings):
    monkeypatch.setattr(plan, "MAX_DECODE_CONTEXT", 300)
    assert run("decode").status is Status.PASSED
    assert warnings == ["decoding past 262144 tokens"]


@pytest.mark.parametrize(
    ("operator", "change", "message"),
    [
        (ATTEND, lambda _, k: k.update(atten_mask=1 - k["atten_mask"]), "diagonal"),
        (ATTEND, lambda _, k: k.update(atten_mask=k["atten_mask"][:64]), "2048 x"),
        (ATTEND, lambda _, k: k.update(atten_mask=k["atten_mask"].half()), "int8"),
        (ATTEND, lambda _, k: k.pop("scale"), "relative error"),
        (ATTEND, lambda _, k: k.update(sparse_mode=2), "sparse_mode"),
        (ATTEND, lambda _, k: k.update(block_size=100), "block size"),
        (ATTEND, lambda _, k: k.update(block_table=k["block_table"].long()), "int32"),
        (ATTEND, lambda _, k: k.update(actual_seq_lengths=[37, 1, 7, 1]), "cumulative"),
        (ATTEND, lambda a, _: a.insert(0, a.pop(0).float()), "float16"),
        (ATTEND, lambda a, _: a.insert(0, a.pop(0).mT.contiguous().mT), "contiguous"),
        (WRITE, lambda _, k: k.pop("cache_mode"), "PA_NZ"),
        (WRITE, lambda a, _: a[4][-1:].fill_(-1), "slots must be from 0"),
        (WRITE, lambda a, _: a[4].fill_(200), "unique"),
    ],
)
def test_the_simulator_rejects_a_mistake(monkeypatch, operator, change, message):
    alter(monkeypatch, operator, change)
    result = run("mixed batch")
    assert result.status is Status.FAILED
    assert message in result.reason


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("window edge, mixed", lambda _, k: k.update(pre_tokens=k["pre_tokens"] + 1)),
        ("window edge, decode", lambda _, k: k.update(atten_mask=~k["atten_mask"])),
        ("fp32 scores, window", lambda _, k: k.update(inner_precise=1)),
        (
            "NaN in unused slots, decode",
            lambda _, k: k.update(actual_seq_lengths_kv=[2, 16, 17, 330]),
        ),
    ],
)
def test_a_false_assumption_fails_its_case(monkeypatch, name, change):
    alter(monkeypatch, ATTEND, change)
    result = run(name)
    assert result.status is Status.FAILED
    assert result.traceback is None


def test_the_check_at_load_covers_the_layers_window(monkeypatch):
    shape = {"head_size": 128, "num_heads": 4, "num_kv_heads": 2}
    cases = conformance.load_cases(PagedAttention(**shape, scale=1, sliding_window=512))
    options = {"device": NPU, "dtype": torch.float16, "cases": cases, **shape}
    assert check_attention(ASCEND_PAGED, **options) is None
    alter(monkeypatch, ATTEND, lambda _, k: k.update(pre_tokens=20))
    assert "relative error" in check_attention(ASCEND_PAGED, **options)


def test_without_the_keep_alive_a_delayed_launch_goes_wrong(
    monkeypatch, delayed_launches
):
    assert run("prefill").status is Status.PASSED
    monkeypatch.setattr(fused.IN_FLIGHT, "hold", lambda *tensors: None)
    assert run("prefill").status is Status.FAILED


def test_held_tensors_are_released_once_run_and_bounded_until_then(monkeypatch):
    events = []

    class Event:
        done = False

        def record(self):
            events.append(self)

        def query(self):
            return self.done

        def synchronize(self):
            self.done = True

    monkeypatch.setattr(torch_npu.npu, "Event", Event)
    in_flight = InFlight(max_bytes=250)

    def launch():
        in_flight.hold(torch.zeros(100, dtype=torch.int8))
        in_flight.fence()
        return in_flight.num_bytes

    assert [launch(), launch(), launch()] == [100, 200, 200]
    assert [event.done for event in events] == [True, False, False]
    events[1].done = events[2].done = True
    assert launch() == 100


@pytest.mark.parametrize(
    ("changes", "accepted"),
    [
        ({}, True),
        ({"head_size": 80, "block_size": 128, "kv_cache_dtype": "float16"}, True),
        ({"head_size": 512}, False),
        ({"dtype": torch.float32}, False),
        ({"has_sink": True}, False),
        ({"block_size": 16}, False),
        ({"block_size": 256}, False),
        ({"kv_cache_dtype": "bfloat16"}, False),
    ],
)
def test_which_layers_the_backend_leaves_to_the_next(changes, accepted):
    flags = ("use_mla", "has_sink", "use_sparse", "use_mm_prefix")
    settings = dict.fromkeys((*flags, "use_per_head_quant_scales"), False) | {
        "head_size": 128,
        "dtype": torch.float16,
        "kv_cache_dtype": "auto",
        "block_size": None,
        "device_capability": None,
        "attn_type": "decoder",
        "has_sliding_window": True,
    }
    reasons = AscendAttentionBackend.validate_configuration(**settings | changes)
    assert (not reasons) == accepted


def sent(tensor):
    """As vLLM uploads, with no wait."""
    return tensor.pin_memory().to(NPU, non_blocking=True)


class Layer:
    """A layer of 4 heads of 80 on 2 KV heads, with the cache that vLLM gives it."""

    def __init__(self, num_blocks, layout=KVCacheLayout.LHBNC, **features):
        plain = AttentionSpec(
            block_size=128, num_kv_heads=2, head_size=80, dtype=torch.float16
        )
        self.spec = spec = AscendAttentionBackend.customize_spec(plain)
        size = spec.page_size_bytes * num_blocks
        strides = compute_layout_strides(spec, num_blocks, 1, layout)
        (self.cache,) = create_kv_cache_views(
            torch.zeros(size, dtype=torch.int8, device=NPU),
            spec,
            num_blocks,
            layout,
            KVCacheTensor(size, ["layer"], *strides[:2]),
        )
        self.attention = PagedAttention(4, 2, 80, 0.1, **features)

    def step(self, table, requests, slots=None, drafts=0):
        """`requests` give their new tokens and their tokens in all."""
        starts = torch.tensor([0, *accumulate(new for new, _ in requests)])
        lengths = torch.tensor([total for _, total in requests])
        slots = slots or [
            blocks[position // 128] * 128 + position % 128
            for blocks, (new, total) in zip(table, requests, strict=True)
            for position in range(total - new, total)
        ]
        common = CommonAttentionMetadata(
            query_start_loc=sent(starts),
            query_start_loc_cpu=starts,
            seq_lens=sent(lengths),
            seq_lens_cpu_upper_bound=lengths + drafts,
            num_reqs=len(requests),
            num_actual_tokens=len(slots),
            max_query_len=int(starts.diff().max()),
            max_seq_len=int(lengths.max()),
            block_table_tensor=sent(torch.tensor(table, dtype=torch.int32)),
            slot_mapping=sent(torch.tensor(slots)),
        )
        config = SimpleNamespace(speculative_config="ngram" if drafts else None)
        return AttentionStepBuilder(self.spec, [], config, NPU).build(0, common)

    def __call__(self, step, qkv):
        query, key, value = sent(qkv).split([4, 2, 2], dim=1)
        output = torch.zeros(query.shape, dtype=query.dtype, device=NPU)
        self.attention(query, (key, value), self.cache, step, output)
        return output


def tokens(count):
    random = torch.Generator().manual_seed(count)
    return torch.randn(count, 8, 80, generator=random).half()


def assert_attends(output, context):
    """`output` is for the last tokens of `context`."""
    query, key, value = context.double().transpose(0, 1).split([4, 2, 2])
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=0.1, enable_gqa=True
    ).transpose(0, 1)[-len(output) :]
    compare(output.cpu().double(), expected, TOLERANCES[torch.float16])


@pytest.mark.parametrize("layout", AscendAttentionBackend.supported_kv_cache_layouts())
def test_a_prompt_in_chunks_on_vllms_cache(layout, warnings, delayed_launches):
    attend, prompt = Layer(4, layout), tokens(300)
    for start, end in [(0, 130), (130, 299), (299, 300)]:
        step = attend.step([[3, 1, 2]], [(end - start, end)])
        assert_attends(attend(step, prompt[start:end]), prompt[:end])
    assert bool(warnings) == (layout is not KVCacheLayout.LHBNC)


@pytest.mark.parametrize("slopes", [None, [0.0] * 4])
def test_a_layer_that_shares_a_cache_only_reads_it(monkeypatch, slopes):
    monkeypatch.setattr(check, "current_platform", SimpleNamespace(device_type="npu"))
    with NPU, set_default_torch_dtype(torch.float16):  # as while a model loads
        owner, sharer = (
            AscendAttentionBackend.get_impl_cls()(
                4, 80, 0.1, 2, slopes, None, "auto", None, "decoder", target
            )
            for target in (None, "owner")
        )
    attend, prompt = Layer(2), tokens(9)
    step = attend.step([[1]], [(9, 9)])
    query, key, value = prompt.to(NPU).split([4, 2, 2], dim=1)
    for impl, entries in ((owner, (key, value)), (sharer, (value, key))):
        output = torch.empty(query.shape, dtype=query.dtype, device=NPU)
        impl.forward(None, query, *entries, attend.cache, step, output)
        assert_attends(output, prompt)


def test_shared_prefixes_may_add_up_to_more_than_the_cache():
    attend, prefix, own = Layer(6), tokens(256), tokens(3)
    attend(attend.step([[1, 2]], [(256, 256)]), prefix)
    counts.clear()
    output = attend(attend.step([[1, 2, n] for n in (3, 4, 5)], [(1, 257)] * 3), own)
    assert (counts[WRITE], counts[ATTEND]) == (1, 2)
    for n in range(3):
        assert_attends(output[n : n + 1], torch.cat((prefix, own[n : n + 1])))


@pytest.mark.parametrize("size", [1, 24])
@pytest.mark.parametrize("features", [{}, {"sliding_window": 4}, {"soft_cap": 30.0}])
def test_a_decode_step_reads_nothing_back_whatever_its_size(size, features):
    attend = Layer(size + 1, **features)
    counts.clear()
    step = attend.step([[n + 1] for n in range(size)], [(1, 9)] * size)
    for _ in range(3):
        attend(step, tokens(size))
    assert counts["waits"] == 0
    assert counts[ATTEND] == counts[WRITE] == (0 if "soft_cap" in features else 3)


def test_speculation_reads_the_true_lengths_once():
    attend = Layer(2)
    counts.clear()
    step = attend.step([[1]], [(3, 9)], drafts=2)
    attend(step, tokens(3))
    assert step.seq_lens == [9]
    assert counts["waits"] == 1


@pytest.mark.parametrize("features", [{}, {"soft_cap": 30.0}])
def test_padding_and_dummy_batches_write_nothing(features):
    attend = Layer(2, **features)
    attend(attend.step([[0], [0]], [(2, 2), (2, 2)], slots=[-1] * 4), tokens(4))
    assert not attend.cache.cpu().any()
    attend(attend.step([[1], [0]], [(1, 6), (0, 0)], slots=[133, -1]), tokens(2))
    written = attend.cache.cpu().any(dim=-1).nonzero().tolist()
    assert written == [[1, 0, 5], [1, 1, 5]]
