"""The fused norms, rotary, SwiGLU and routing on the simulated device."""

import logging
from functools import partial

import pytest
import torch
import torch_npu
from transformers import AutoConfig, AutoModel
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor import custom_op
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.router import fused_topk_bias_router
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.models.transformers.fusers.rms_norm import (
    TPAwareGemmaRMSNorm,
    TPAwareRMSNorm,
)

from ascend_plugin.layers import conformance, fused, register_layers
from ascend_plugin.platform import AscendPlatform
from platform_plugins import kernel_choice
from platform_plugins.engine.platforms.transformers_rotary import (
    FusedRotation,
    fuse_rotary,
)
from platform_plugins.kernels.conformance.compare import TOLERANCES, compare
from platform_plugins.kernels.conformance.runner import Status, run_check
from tests.support.npu import counts
from tests.support.npu.operators import Refused

NPU = torch.device("npu", 0)
HALF = torch.float16
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture(scope="module", autouse=True)
def _layers():
    config = VllmConfig(compilation_config=CompilationConfig(custom_ops=["all"]))
    with set_current_vllm_config(config), pytest.MonkeyPatch.context() as patch:
        patch.setattr(custom_op, "current_platform", AscendPlatform())
        register_layers()
        yield


@pytest.fixture
def logged(caplog, monkeypatch):
    kernel_choice.log_choice.cache_clear()
    monkeypatch.setattr(kernel_choice, "logger", logging.getLogger("choices"))
    caplog.set_level(logging.INFO, "choices")
    return caplog


def draw(*shape):
    return torch.randn(
        shape, generator=torch.Generator().manual_seed(sum(shape))
    ).half()


def ones(*shape, dtype=HALF):
    return torch.ones(shape, dtype=dtype, device=NPU)


def assert_close(actual, expected):
    compare(actual.cpu().double(), expected.double(), TOLERANCES[HALF])


def normed(x, weight, epsilon):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight.double()


def test_the_table_passes():
    results = [run_check(check) for check in conformance.checks(NPU)]
    assert [r for r in results if r.status is not Status.PASSED] == []


def test_the_table_rejects_squares_in_float16(monkeypatch):
    def narrow(x, gamma, epsilon):
        return (x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gamma,)

    monkeypatch.setattr(torch_npu, "npu_rms_norm", narrow)
    checks = [c for c in conformance.checks(NPU) if c.dtype == HALF]
    assert "norm near 65504" in {c.case for c in checks if run_check(c).reason}


@pytest.mark.parametrize(
    "stock", [RMSNorm, TPAwareRMSNorm, GemmaRMSNorm, TPAwareGemmaRMSNorm]
)
def test_norms_are_fused_and_read_epsilon_at_each_call(stock):
    layer, weight, x = stock(64), draw(64), draw(1, 5, 64)
    layer.weight = torch.nn.Parameter(weight.to(NPU), requires_grad=False)
    layer.variance_epsilon = 0.5
    weight = weight.double() + issubclass(stock, GemmaRMSNorm)
    counts.clear()
    assert_close(layer(x.to(NPU)), normed(x, weight, 0.5))
    output, total = layer(x.to(NPU), x.flip(1).to(NPU))
    assert_close(total, x.double() + x.flip(1))
    assert_close(output, normed(x.double() + x.flip(1), weight, 0.5))
    assert counts["npu_rms_norm"] + counts["npu_add_rms_norm"] == 2
    assert layer.name == stock.name


def test_a_norm_without_a_weight_or_without_tokens():
    layer, x = TPAwareRMSNorm(0, has_weight=False), draw(5, 64)
    assert_close(layer(x.to(NPU)), normed(x, torch.ones(64), 1e-6))
    assert layer(ones(0, 64), ones(0, 64))[0].shape == (0, 64)


def test_a_norm_outside_the_limits_is_native_and_logged_once(logged):
    layer, x = RMSNorm(64, var_hidden_size=16).to(NPU), draw(5, 64)
    expected = x.double() / (x[:, :16].double().square().mean(1, True) + 1e-6).sqrt()
    for _ in range(2):
        assert_close(layer(x.to(NPU)), expected)
    assert logged.text.count("Using plain torch for RMSNorm") == 1


def test_swiglu_is_fused():
    x = draw(5, 144)[:, :128]
    counts.clear()
    gate, up = x.double().chunk(2, dim=1)
    assert_close(
        SiluAndMul()(draw(5, 144).to(NPU)[:, :128]), gate * gate.sigmoid() * up
    )
    assert counts["npu_swiglu"] == 1


@pytest.mark.parametrize(
    ("parameters", "neox", "launches"),
    [
        ({}, True, 1),
        ({}, False, 1),
        ({"partial_rotary_factor": 0.5}, False, 2),
        (LLAMA3, True, 1),
        (YARN, True, 0),
    ],
)
def test_rotary_layers(parameters, neox, launches, logged):
    layer = get_rope(
        32, 128, neox, {"rope_type": "default", **parameters}, torch.float32
    )
    positions, query, key = torch.tensor([0, 1, 100]), draw(3, 128), draw(3, 2, 32)
    table = layer.cos_sin_cache.double()
    expected = layer.forward_static(
        positions, query.double(), key.double(), 32, layer.rotary_dim, table, neox
    )
    counts.clear()
    outputs = layer(positions.to(NPU), query.to(NPU), key.to(NPU))
    for output, answer in zip(outputs, expected, strict=True):
        assert_close(output, answer)
    assert counts["npu_rotary_mul"] + counts["npu_mrope"] == launches
    assert ("no cosines above 1" in logged.text) == (not launches)


@pytest.mark.parametrize(
    ("name", "rope", "launches"),
    [("llama", {}, 2), ("qwen2", {}, 2), ("qwen2", YARN, 0), ("cohere", {}, 0)],
)
@torch.no_grad()
def test_rotary_in_transformers_models(name, rope, launches, logged, monkeypatch):
    config = AutoConfig.for_model(
        name,
        vocab_size=8,
        hidden_size=64,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, **rope},
    )
    model = AutoModel.from_config(config)
    file = type(model.rotary_emb).__init__.__globals__
    stock = file["apply_rotary_pos_emb"]
    monkeypatch.setitem(file, "apply_rotary_pos_emb", stock)
    fuse_rotary(model, partial(FusedRotation, fused))
    q, k = draw(1, 5, 4, 16).transpose(1, 2), draw(1, 5, 2, 16).transpose(1, 2)
    inputs = (q, k, *model.rotary_emb(q, torch.arange(5)[None]))
    counts.clear()
    outputs = file["apply_rotary_pos_emb"](*(x.to(NPU) for x in inputs))
    for output, answer in zip(
        outputs, stock(*(x.double() for x in inputs)), strict=True
    ):
        assert_close(output, answer)
    assert counts["npu_rotary_mul"] == launches
    assert ("Using plain torch" in logged.text) == (not launches)


def test_tracing_sees_the_stock_rotation():
    rotation = FusedRotation(fused, lambda q, k, cos, sin, _: (q * cos, k * sin))
    traced = torch.fx.symbolic_trace(lambda q, k, cos, sin: rotation(q, k, cos, sin))
    assert "q * cos" in traced.code


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("biased", [False, True])
def test_vllms_routers_run_without_its_extension(scoring, biased):
    logits, bias = draw(6, 12), draw(12).float() * biased
    scores = logits.double()
    scores = scores.softmax(1) if scoring == "softmax" else scores.sigmoid()
    expected_ids = (scores + bias).topk(3).indices
    expected = scores.gather(1, expected_ids)
    arguments = {
        "hidden_states": ones(6, 8),
        "gating_output": logits.to(NPU),
        "topk": 3,
        "renormalize": True,
        "scoring_func": scoring,
    }
    bias = bias.to(NPU)
    counts.clear()
    if biased:
        weights, ids = fused_topk_bias_router.fused_topk_bias(
            e_score_correction_bias=bias, routed_scaling_factor=2.0, **arguments
        )
    else:
        weights, ids, _ = fused_topk(**arguments)
    assert counts["waits"] == 0
    assert ids.cpu().tolist() == expected_ids.tolist()
    assert_close(weights, expected / expected.sum(1, keepdim=True) * (1 + biased))


def test_padding_is_routed_to_no_expert():
    weights, ids = ones(2, 2, dtype=torch.float32), ones(2, 2, dtype=torch.int32)
    padding = torch.tensor([False, True]).to(NPU)
    logits = draw(2, 4).to(NPU)
    torch.ops._moe_C.topk_softmax(
        weights, ids, ids.clone(), logits, True, None, padding
    )
    assert (ids.cpu() < 0).tolist() == [[False, False], [True, True]]


def rotary(shape, angles, mode="half", cos=1):
    return torch_npu.npu_rotary_mul(
        ones(*shape), ones(*angles) * cos, ones(*angles), mode
    )


def add_norm(x, gamma):
    return torch_npu.npu_add_rms_norm(x, x, gamma)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch_npu.npu_rms_norm(ones(2, 8), ones(8).bfloat16()), "dtype"),
        (lambda: torch_npu.npu_rms_norm(ones(2, 8), ones(4)), "shape"),
        (lambda: add_norm(ones(2, 8), ones(8).float()), "dtype"),
        (lambda: add_norm(ones(0, 8), ones(8)), "empty"),
        (lambda: torch_npu.npu_swiglu(ones(2, 8)[:, :4]), "contiguous"),
        (lambda: torch_npu.npu_swiglu(ones(2, 7)), "even"),
        (lambda: rotary((2, 3, 896), (2, 1, 896)), "under 896"),
        (lambda: rotary((2, 1000, 8), (2, 1, 8)), "no layout"),
        (lambda: rotary((2, 3, 8), (2, 1, 4)), "no layout"),
        (lambda: rotary((2, 3, 8), (2, 3, 8), "interleave"), "no layout"),
        (lambda: rotary((2, 3, 8), (2, 1, 8), cos=1.1), r"\[-1, 1\]"),
    ],
)
def test_the_simulator_refuses(call, message):
    with pytest.raises(Refused, match=message):
        call()
