"""What vLLM resolves on each simulated card, with the plugin and without it."""

import json
from functools import cache

import pytest

from tests.support.cards import ENVIRONMENT
from tests.support.commands import run
from tests.support.quantize import Scheme, write_quantized

PLATFORMS = {
    "t4": "CudaPluginPlatform",
    "h100": "CudaPluginPlatform",
    "rx7900": "RocmPluginPlatform",
    "rx9060": "RocmPluginPlatform",
}
STOCK_ATTENTION = {
    "t4": "TRITON_ATTN",
    "h100": "FLASH_ATTN",
    "rx7900": "TRITON_ATTN",
    "rx9060": "ROCM_ATTN",
}
SCHEMES = {
    "awq": Scheme("awq"),
    "gptq": Scheme("gptq", group_size=64, symmetric=True),
    "gptq 8": Scheme("gptq", 8, group_size=64, symmetric=True),
    "act-order": Scheme("gptq", act_order=True),
}
KINDS = ("dense", "hybrid", "speculative", "pooling", "parallel")

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def resolve(checkpoints, tmp_path_factory):
    dense = {"model": str(checkpoints.tiny("qwen3")), "dtype": "float16"}
    hybrid = dense | {"model": str(checkpoints.tiny("qwen3_5_text"))}

    def options(**chosen):
        return {"additional_config": {"platform_plugins": chosen}}

    fp32_attention = options(attention_reduce_in_fp32=True)
    common = {
        "dense": dense,
        "hybrid": hybrid,
        "speculative": dense
        | {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        "pooling": dense | {"runner": "pooling"},
        "parallel": dense
        | {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_lora": True},
    }
    ours = {
        "fp32 attention": dense | fp32_attention,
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
    ours["awq, none"] = ours["awq"] | options(fp32_reduce="none")
    ours["awq, ours"] = ours["awq"] | options(gemm_kernel="triton")

    @cache
    def resolve(card, plugin=True):
        cases = json.dumps(common | ours if plugin else common)
        env = ENVIRONMENT | ({} if plugin else {"VLLM_PLATFORM_HARDWARE": "none"})
        result = run("python", "-m", "tests.support.cards.describe", card, cases, **env)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1])

    return resolve


@pytest.mark.parametrize("card", ["t4", "h100", "rx7900"])
def test_the_configuration_differs_only_where_we_mean_it_to(resolve, card):
    ours, stock = resolve(card), resolve(card, plugin=False)
    assert ours["platform"] == PLATFORMS[card] != stock["platform"]
    for kind in KINDS:
        assert (
            ours[kind]["attention"] == stock[kind]["attention"] == STOCK_ATTENTION[card]
        )
        with_us, without = ours[kind]["config"], stock[kind]["config"]
        assert len(without) > 300
        changed = {
            key
            for key in with_us | without
            if with_us.get(key) != without.get(key)
            and not key.startswith("additional_config.platform_plugins.")
            and key != "instance_id"
            and "port" not in key.replace("support", "")
        }
        expected = {"cache_config.mamba_ssm_cache_dtype"} if kind == "hybrid" else set()
        assert changed == expected


@pytest.mark.parametrize("card", ["t4", "h100", "rx7900", "rx9060"])
def test_attention_changes_only_when_asked_and_needed(resolve, card):
    ours = resolve(card)
    assert ours["dense"]["attention"] == STOCK_ATTENTION[card]
    assert ours["by name"]["attention"] == "TRITON_PAGED"
    in_fp32 = STOCK_ATTENTION[card].replace("ROCM_ATTN", "TRITON_ATTN")
    assert ours["fp32 attention"]["attention"] == in_fp32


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


OURS = "PackedLinearMethod"
MARLIN, HUMMING = "MarlinLinearKernel", "HummingLinearKernel"
TRITON, HYBRID = "TritonW4A16LinearKernel", "RDNAHybridW4A16LinearKernel"


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("t4", {"awq": TRITON, "gptq": TRITON, "gptq 8": HUMMING, "awq, none": MARLIN}),
        ("h100", {"awq": HUMMING, "gptq": "MacheteLinearKernel"}),
        ("rx7900", {"awq": HYBRID, "gptq": HYBRID, "awq, none": "AutoAWQLinearMethod"}),
    ],
)
def test_quantized_layers_go_to_a_kernel_that_sums_in_fp32(resolve, card, expected):
    expected = expected | {"act-order": OURS, "awq, ours": OURS}
    ours = resolve(card)
    assert {name: ours[name].get("linear", ours[name]) for name in expected} == expected
