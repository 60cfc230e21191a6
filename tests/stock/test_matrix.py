"""Whatever loads in stock vLLM loads with the plugins, and on the same kernels."""

import pytest

from tests.stock import differences
from tests.stock.cases import read_cases
from tests.stock.checkpoints import Checkpoints
from tests.stock.differences import DIFFERENCES
from tests.stock.matrix import Matrix
from tests.stock.settings import CHIPS, DEFAULTS, NEVER_LOAD, SETTINGS
from tests.support.machines import full
from tests.support.versions import IS_VLLM_0_35

pytestmark = pytest.mark.serverless

_FLOAT32 = {"dtype": "float32", "quantization": "compressed-tensors/mxfp4"}
# Each of these has stopped a server, or changed its kernels.
REPORTED = {
    "rtx3090": [
        {"cache": "fp8"},
        {"load format": "runai_streamer"},
        {"model": "experts", "quantization": "gptq"},
        {"quantization": "humming/3 bits"},
        {"quantization": "awq/groups of 256"},
        {"quantization": "awq", "dtype": "bfloat16"},
        {"dtype": "float32"},
        {"model": "hybrid", "quantization": "awq", "speculation": "mtp"},
    ],
    "t4": [
        {"model": "mla", "quantization": "fp8"},
        {"model": "experts", "quantization": "fp8_per_block"},
        {"model": "experts", "quantization": "awq/groups of 256"},
    ],
    "a100": [
        _FLOAT32 | {"load format": "dummy"},
        _FLOAT32 | {"model": "experts", "lora": True},
        _FLOAT32 | {"model": "hybrid", "speculation": "mtp"},
    ],
    "rtx4090": [
        {
            "model": "mla",
            "dtype": "bfloat16",
            "quantization": "modelopt",
            "speculation": "mtp",
        },
    ],
    "h100": [
        {"cache": "fp8_e5m2"},
        {"model": "experts", "quantization": "modelopt_fp4", "dtype": "bfloat16"},
        {"quantization": "compressed-tensors/zero points", "dtype": "bfloat16"},
    ],
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("matrix"))


@pytest.fixture(scope="module")
def matrix(files):
    whole = Matrix(files)
    for chip in CHIPS:
        whole.run(chip, read_cases(chip))
    return whole


def names_what_stock_cannot_serve(found):
    """There stock vLLM loads, and stops in its first step: see the table's last row."""
    is_compressed = str(found.case["quantization"]).startswith("compressed-tensors")
    lacks_tensors = "the checkpoint lacks its" in found.error
    return found.dtype == "float32" and is_compressed and lacks_tensors


def assert_no_harm(comparisons):
    harms = {}
    for found in comparisons:
        if found.error and not names_what_stock_cannot_serve(found):
            harms.setdefault(found.error, f"{found.chip} {found.case}\n{found.log}")
        for fact, change in found.changes.items():
            if not any(row.explains(found, fact) for row in DIFFERENCES):
                harms.setdefault(change, f"{fact} on {found.chip} {found.case}")
    assert not harms, "\n\n".join(f"{harm}: {where}" for harm, where in harms.items())


def rows_seen(matrix):
    return {
        row
        for found in matrix.comparisons
        for row in DIFFERENCES
        if any(row.explains(found, fact) for fact in found.changes)
    }


@pytest.mark.parametrize(
    "chip", [c if c == "rtx3090" else pytest.param(c, marks=full) for c in REPORTED]
)
def test_reported_cases(files, chip):
    some = Matrix(files).run(chip, [DEFAULTS | case for case in REPORTED[chip]])
    assert some.refusals == []
    assert_no_harm(some.comparisons)


@full
@pytest.mark.timeout(5400)
class TestEveryPair:
    def test_it_loads_with_no_other_difference(self, matrix):
        partly = sum(not found.is_whole for found in matrix.comparisons)
        print(f"{partly} of {len(matrix.comparisons)} cases load with no repacking.")
        assert_no_harm(matrix.comparisons)

    def test_the_table_lists_nothing_else(self, matrix):
        seen = rows_seen(matrix)
        rows = [row for row in DIFFERENCES if IS_VLLM_0_35 or not row.only_on_0_35]
        assert [row.change for row in rows if row not in seen] == []

    def test_the_cases_are_of_this_release(self, matrix):
        """If not, run tests.stock.search."""
        assert matrix.refusals == []


@full
@pytest.mark.each_release
@pytest.mark.skipif(not IS_VLLM_0_35, reason="the newest release tries every pair")
def test_each_value_on_the_chips_where_we_change_most(files):
    some = Matrix(files)
    for chip in ("t4", "rx7900"):
        cases = read_cases(chip)
        simplest = sorted(cases, key=lambda case: len(case.items() - DEFAULTS.items()))
        # With experts, a case has most kinds of layer.
        simplest.sort(key=lambda case: case["model"] != "experts")
        for_value = {v: case for case in reversed(simplest) for v in case.items()}
        some.run(chip, [case for case in cases if case in for_value.values()])
    assert len(some.comparisons) > 100
    assert_no_harm(some.comparisons)
    assert {row for row in DIFFERENCES if row.only_on_0_35} <= rows_seen(some)


@pytest.mark.skipif(IS_VLLM_0_35, reason="the cases are the newest release's")
def test_every_value_takes_part():
    """For one that is new in vLLM, run tests.stock.search. It may need a checkpoint
    or arguments to load."""
    cases = [case for chip in CHIPS for case in read_cases(chip)]
    missing = {
        value
        for name, values in SETTINGS.items()
        for value in set(values) - {case[name] for case in cases}
    }
    assert missing <= NEVER_LOAD


def test_the_manual_has_the_table():
    assert differences.PAGE.read_text() == differences.page_with_table()
