"""The Triton paged attention, under the interpreter."""

import importlib.util
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from platform_plugins.hardware import Chip
from platform_plugins.kernels.chips import assume_chip, launch_settings
from platform_plugins.kernels.conformance import attention, check_attention
from platform_plugins.kernels.conformance.attention import TRITON_PAGED, make_check
from platform_plugins.kernels.conformance.attention_cases import CASES, Case
from platform_plugins.kernels.conformance.attention_inputs import build
from platform_plugins.kernels.conformance.compare import TOLERANCES, compare
from platform_plugins.kernels.conformance.runner import Status, run_check
from platform_plugins.kernels.triton_attention import (
    FP8_DTYPES,
    kernels,
    launch,
    paged_attention,
)

# NumPy remarks on each infinity and NaN, which these cases make on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CPU = torch.device("cpu")
BY_NAME = {case.name: case for case in CASES}
SLOW = {"later chunk", "long decode", "block 544", "block 1056"}


@pytest.fixture(autouse=True)
def _hopper():
    """Its large tiles take the interpreter the fewest steps."""
    with assume_chip(Chip("sm_90", 40)):
        yield


def outcome(case, dtype=torch.float16):
    return run_check(make_check(TRITON_PAGED, case, dtype, CPU))


def table():
    for case in CASES:
        for dtype in case.dtypes:
            is_quick = dtype == torch.float16 and case.name not in SLOW
            marks = () if is_quick or case.name == "mixed batch" else pytest.mark.full
            yield pytest.param(case, dtype, id=f"{case.name}-{dtype}", marks=marks)


@pytest.mark.parametrize(("case", "dtype"), list(table()))
def test_the_table(case, dtype):
    result = outcome(case, dtype)
    assert result.status is Status.PASSED, result.traceback or result.reason


@pytest.mark.parametrize(
    "seed",
    [*range(3), *(pytest.param(s, marks=pytest.mark.full) for s in range(3, 20))],
)
def test_random_shapes_on_random_chips(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 1, 3, rng.randint(2, 18)]) for _ in range(2)]
    lengths.insert(rng.randrange(3), rng.randint(1, 12))
    num_kv_heads = rng.choice([1, 1, 2])
    case = Case(
        "random",
        tuple((new, new and new + rng.randrange(130)) for new in lengths),
        num_kv_heads * rng.choice([1, 2, 3, 5, 6, 8]),
        num_kv_heads,
        head_size=rng.choice([32, 40, 64, 80, 112, 192]),
        block_size=rng.choice([1, 7, 16, 48, 544]),
        layout=rng.choice(["slots first", "heads first"]),
        stale=torch.nan,
        sliding_window=rng.choice([None, None, 1, rng.randint(2, 140)]),
        soft_cap=rng.choice([None, 2.0]),
        alibi=rng.random() < 0.3,
        sinks=rng.random() < 0.3,
        cache_dtype=rng.choice([None, None, None, *FP8_DTYPES]),
        spare_tokens=rng.choice([0, 5]),
        max_query_len=rng.choice([None, 1, 100]),
    )
    chip = Chip(rng.choice([*launch_settings(), "unknown"]), rng.choice([1, 64]))
    with assume_chip(chip):
        result = outcome(case, rng.choice([torch.float16, torch.bfloat16]))
    assert result.status is Status.PASSED, (case, chip, result)


@pytest.mark.full
def test_more_requests_than_one_step_of_the_search():
    requests = ((1, 2), *((0, 0),) * 130, (3, 9), (1, 5))
    case = Case("", requests, num_heads=16, num_kv_heads=1, max_query_len=1)
    assert outcome(case).status is Status.PASSED


@pytest.mark.parametrize("cache_dtype", FP8_DTYPES)
def test_every_float8_value_is_decoded_from_its_bits(cache_dtype):
    case = Case("", ((1, 1),), 1, 1, head_size=256, cache_dtype=cache_dtype)
    inputs, _ = build(case, torch.float16, CPU)
    values = torch.arange(256, dtype=torch.uint8).view(cache_dtype)
    inputs.kv_cache[1, 0, 0, 256:] = values
    inputs.v_scale.fill_(1)
    output = torch.empty_like(inputs.query)
    with assume_chip(Chip("sm_80", 1)):
        paged_attention(output=output, **vars(inputs))
    torch.testing.assert_close(
        output[0, 0], values.half(), rtol=0, atol=0, equal_nan=True
    )


MUTATIONS = {
    "a 16-bit accumulator": (
        "sums *= decay[:, None]",
        "sums = (sums * decay[:, None]).to(dtype).to(tl.float32)",
        BY_NAME["values near 65504"],
    ),
    "16-bit partials": (
        "tl.store(sums_ptr, sums,",
        "tl.store(sums_ptr, sums.to(dtype),",
        BY_NAME["values near 65504"],
    ),
    "16-bit scores": (
        "distance = positions",
        "scores = scores.to(dtype).to(tl.float32); distance = positions",
        BY_NAME["raw scores of 500,000"],
    ),
    "an unmasked load": (
        "readable = stored[:, None] & in_head",
        "readable = in_head",
        BY_NAME["NaN in unused slots, decode"],
    ),
    "an off-by-one window": (
        "distance < WINDOW",
        "distance <= WINDOW",
        BY_NAME["window"],
    ),
    "a NaN replaced by zero": (
        "result = (sums * factor).to(",
        "result = tl.where(sums == sums, sums * factor, 0.0).to(",
        BY_NAME["NaN in the inputs"],
    ),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_broken_kernel_is_rejected(name, tmp_path, monkeypatch):
    right, wrong, case = MUTATIONS[name]
    source = Path(kernels.__file__).read_text()
    assert source.count(right) == 1
    path = tmp_path / "mutant.py"
    path.write_text(source.replace(right, wrong))
    spec = importlib.util.spec_from_file_location("mutant", path)
    mutant = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(mutant)
    monkeypatch.setattr(launch, "kernels", mutant)
    result = outcome(case)
    assert result.status is Status.FAILED
    assert result.traceback is None  # for its answer, and not for crashing


@pytest.mark.full
@pytest.mark.parametrize("name", ["mixed batch", "padded batch", "rows with no key"])
def test_a_launch_made_for_other_lengths_stays_right(name, monkeypatch):
    def capture(launches):
        (launch,) = launches
        launch()
        return SimpleNamespace(replay=launch)

    monkeypatch.setattr(attention, "capture", capture)
    attention._verify(TRITON_PAGED, BY_NAME[name], torch.float16, CPU, replay=True)


def test_it_traces_as_one_graph():
    inputs, expected = build(Case("", ((3, 9), (1, 5))), torch.float16, CPU)

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def layer(arguments):
        output = torch.empty_like(arguments["query"])
        paged_attention(output=output, **arguments)
        return output.double()

    compare(layer(dict(vars(inputs))), expected, TOLERANCES[torch.float16])


def test_the_check_at_load_passes():
    layer = {"head_size": 64, "num_heads": 3, "num_kv_heads": 1}
    why = check_attention(TRITON_PAGED, device="cpu", dtype=torch.bfloat16, **layer)
    assert why is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_cache": torch.zeros(2, 2, 16, 128)}, "torch.float32 cache"),
        ({"kv_cache": torch.zeros(2, 3, 16, 128).half()}, "matching shapes"),
        ({"kv_cache": torch.zeros(2, 2, 16, 128).to(torch.float8_e5m2)}, "k_scale"),
        ({"query": torch.zeros(1, 8, 1024).half()}, "above 512"),
        ({"query": torch.zeros(1, 64, 8).half().mT}, "contiguous"),
        ({"scale": 0.0}, "positive"),
    ],
)
def test_what_it_cannot_serve_is_refused(change, message):
    inputs, _ = build(BY_NAME["one token"], torch.float16, CPU)
    with pytest.raises(ValueError, match=message):
        paged_attention(output=torch.empty_like(inputs.query), **vars(inputs) | change)
