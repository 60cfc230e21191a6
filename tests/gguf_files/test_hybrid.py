"""Qwen3.5 in vLLM's NVIDIA model class, on a simulated card."""

import pytest
import torch

from tests.support import gguf_probe
from tests.support.gguf_models import dequantized_model
from tests.support.models import random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import Server

FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
    "in_proj_ba": ["in_proj_b", "in_proj_a"],
}


@pytest.mark.full
def test_its_weights_and_answers_match_transformers(files, env, tmp_path):
    family = "qwen3_5_text"
    path = files.quantized(family, "Q4_K_S")
    flags = ("--dtype", "float16", *gguf_probe.FLAGS)
    with Server(path, *flags, env=env | gguf_probe.ENVIRONMENT, card="t4") as server:
        server.probe("save_weights", path=str(tmp_path / "loaded.pt"))
        assert server.probe("weight_bytes")[0] <= 1.15 * path.stat().st_size
        (choice,) = server.complete_together([random_prompt(6, seed=1)], 3, logprobs=0)
    assert_greedy(files.dequantized(family, path), choice, "float16")
    plain, products = torch.load(tmp_path / "loaded.pt")
    expected = dict(dequantized_model(family, path).named_parameters())

    for name, values in plain.items():
        wanted = expected.pop(name).to(values.dtype)
        torch.testing.assert_close(values, wanted, atol=1e-6, rtol=1e-3)
    for name, product in products.items():
        parent, dot, module = name.rpartition(".")
        parts = [f"{parent}{dot}{p}.weight" for p in FUSED.get(module, [module])]
        matrix = torch.cat([expected.pop(part) for part in parts])
        wanted = gguf_probe.sample_input(matrix.shape[1]).float() @ matrix.T
        torch.testing.assert_close(product.float(), wanted, atol=0.01, rtol=0)
    assert not expected
