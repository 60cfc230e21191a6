"""What our options resolve to on simulated cards. tests/stock has the defaults."""

import json
import re
from collections import Counter
from functools import cache, partial

import pytest

from tests.stock.checkpoints import Checkpoints
from tests.support.cards import ENVIRONMENT
from tests.support.commands import run
from tests.support.models import byte_tokenizer, tiny_model
from tests.support.quantize import Scheme, write_fp8, write_quantized

STOCK_ATTENTION = {
    "t4": "TRITON_ATTN",
    "h100": "FLASH_ATTN",
    "rx7900": "TRITON_ATTN",
    "rx6800": "ROCM_ATTN",
    "rx9060": "ROCM_ATTN",
}
SCHEMES = {
    "awq": Scheme("awq"),
    "gptq": Scheme("gptq", group_size=64, symmetric=True),
    "gptq 8": Scheme("gptq", 8, group_size=64, symmetric=True),
    "act-order": Scheme("gptq", act_order=True),
}
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
EXPERTS = {
    "awq experts": (Scheme("awq"), {}),
    "gptq experts": (SCHEMES["gptq"], {}),
    "auto-round experts": (SCHEMES["gptq"], AUTO_ROUND),
    "compressed experts": (Scheme("compressed-tensors", symmetric=True), {}),
}

pytestmark = [pytest.mark.full, pytest.mark.serverless]


def describe(cases, card):
    env = ENVIRONMENT | {"SIMULATED_CARD": card}
    module = "tests.support.cards.describe"
    result = run("python", "-m", module, json.dumps(cases), **env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def resolve(checkpoints, tmp_path_factory):
    dense = {"model": str(checkpoints.tiny("qwen3")), "dtype": "float16"}
    hybrid = dense | {"model": str(checkpoints.tiny("qwen3_5_text"))}

    def options(**chosen):
        return {"additional_config": {"platform_plugins": chosen}}

    fp32_attention = options(attention_reduce_in_fp32=True)
    ours = {
        "dense": dense,
        "fp32 attention": dense | fp32_attention,
        "bfloat16": dense | {"dtype": "bfloat16"},
        "theirs": dense | {"attention_backend": "ROCM_ATTN"},
        "by name": dense | {"attention_backend": "TRITON_PAGED"},
        "contradiction": dense | fp32_attention | {"attention_backend": "ROCM_ATTN"},
        "all": hybrid | options(fp32_reduce="all"),
        "none": hybrid | options(fp32_reduce="none"),
        "their state": hybrid | {"mamba_ssm_cache_dtype": "float16"},
    }
    for name, scheme in SCHEMES.items():
        folder = tmp_path_factory.mktemp("quantized")
        model, _ = write_quantized(checkpoints.tiny("qwen3"), folder, scheme)
        ours[name] = {"model": str(model)}
    experts = checkpoints.save(
        "wide experts",
        lambda: (
            tiny_model("qwen3_moe", hidden_size=256, moe_intermediate_size=256),
            byte_tokenizer(),
        ),
    )
    for name, (scheme, settings) in EXPERTS.items():
        folder = tmp_path_factory.mktemp("experts")
        model, _ = write_quantized(experts, folder, scheme, **settings)
        ours[name] = {"model": str(model)}
    folder = tmp_path_factory.mktemp("fp8")
    ours["fp8"] = {"model": str(write_fp8(checkpoints.tiny("qwen3"), folder))}
    ours["fp8 experts"] = {"model": str(write_fp8(experts, folder / "experts"))}
    ours["fp8, marlin"] = ours["fp8"] | {"linear_backend": "marlin"}
    ours["fp8, marlin, gemm"] = ours["fp8, marlin"] | options(fp32_reduce="gemm")
    ours["selftest"] = None
    ours["awq, none"] = ours["awq"] | options(fp32_reduce="none")
    ours["awq, gemm"] = (
        ours["awq"] | {"dtype": "bfloat16"} | options(fp32_reduce="gemm")
    )
    ours["awq, ours"] = ours["awq"] | options(gemm_kernel="triton")

    return cache(partial(describe, ours))


@pytest.mark.parametrize("card", STOCK_ATTENTION)
def test_attention_changes_only_where_float16_is_unsafe(resolve, card):
    ours = resolve(card)
    in_fp32 = STOCK_ATTENTION[card].replace("ROCM", "TRITON")
    assert ours["dense"]["attention"] == ours["fp32 attention"]["attention"] == in_fp32
    assert ours["by name"]["attention"] == "TRITON_PAGED"


def test_auto_leaves_bfloat16_and_the_users_own_choice_alone(resolve):
    for case in ("bfloat16", "theirs", "none"):
        assert resolve("rx9060")[case]["attention"] == "ROCM_ATTN"


def test_selftest_checks_flash_attn(resolve):
    rows = [row for row in resolve("h100")["selftest"] if row[0] == "FLASH_ATTN"]
    assert [status for _, status, _ in rows] == ["PASSED"] * 3, rows


def test_a_radeon_6800_passes_selftests_attention():
    """test_serving.py shows why some cases cannot arise."""
    rows = describe({"selftest": "every case"}, "rx6800")["selftest"]
    assert [row for row in rows if row[1] == "FAILED"] == []
    passed = Counter(name for name, status, _ in rows if status == "PASSED")
    assert min(passed["ROCM_ATTN"], passed["TRITON_ATTN"]) >= 22
    assert sum("cannot arise in serving" in str(why) for *_, why in rows) == 4


def test_a_backend_that_cannot_honour_the_option_is_an_error(resolve):
    assert (
        "ROCM_ATTN is not known to keep" in resolve("rx9060")["contradiction"]["error"]
    )


def test_reductions_reach_vllms_own_settings(resolve):
    ours = resolve("h100")
    state = "cache_config.mamba_ssm_cache_dtype"
    assert ours["all"]["config"][state] == "'float32'"
    assert ours["all"]["config"]["model_config.hf_config.head_dtype"] == "'float32'"
    assert ours["none"]["config"][state] == "'auto'"
    assert ours["their state"]["config"][state] == "'float16'"


OURS, MARLIN, HUMMING = (
    "PackedLinearMethod",
    "MarlinLinearKernel",
    "HummingLinearKernel",
)
INTEGERS = ("awq", "gptq", "gptq 8")


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (
            "t4",
            dict.fromkeys(INTEGERS, HUMMING)
            | dict.fromkeys([*EXPERTS, "fp8 experts"], "Humming.*Experts")
            | {"fp8": "HummingF", "awq, none": MARLIN},
        ),
        (
            "h100",
            dict.fromkeys(EXPERTS, "MarlinExperts")
            | {"awq": MARLIN, "gptq": "Machete", "awq, none": HUMMING}
            | {"awq, gemm": MARLIN},
        ),
        (
            "rx7900",
            {"awq": "RDNAHybrid", "gptq": "RDNA3W4A16"}
            | {"compressed experts": "TritonWNA16Experts"},
        ),
        ("rx6800", {"awq": "TritonW4A16", "gptq": "TritonW4A16"}),
    ],
)
def test_quantized_layers_get_the_fastest_safe_stock_kernel(resolve, card, expected):
    for name, kernel in (expected | {"act-order": OURS, "awq, ours": OURS}).items():
        found = resolve(card)[name]
        assert re.search(kernel, str(found.get("kernels"))), (
            name,
            found.get("error"),
            found.get("kernels"),
        )
        # vLLM does not say which kernel auto-round's dense layers have.
        is_claimed = not name.endswith("none") and "auto-round" not in name
        assert ("gemm (a" in found["log"][-1]) == is_claimed, found["log"]


def test_the_audit_would_restart_only_on_kernels_that_can_serve(resolve, tmp_path):
    remedies = set(resolve("h100")["awq"]["remedies"])
    assert {"--attention-backend TRITON_ATTN", "--gemm-kernel triton"} <= remedies
    # We have no kernel for Quark's layers, and only one of vLLM's is for MLA.
    model = Checkpoints(tmp_path).quantized("mla", "quark")
    remedies = describe({"mla": {"model": str(model)}}, "h100")["mla"]["remedies"]
    assert remedies == ["--attention-backend TRITON_MLA"]


def test_the_log_claims_fp32_only_where_it_holds(resolve):
    warning, claim = resolve("t4")["fp8, marlin"]["log"]
    assert re.match("MarlinF.* sums in 16 bits", warning)
    assert "gemm" not in claim
    assert "cannot be honoured" in resolve("t4")["fp8, marlin, gemm"]["error"]
