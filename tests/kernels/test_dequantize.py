"""The portable dequantizers against the gguf package's."""

import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from platform_plugins.kernels.quantized.dequantize import (
    ENCODINGS,
    GGUF_TYPES,
    dequantize,
)
from platform_plugins.kernels.quantized.samples import random_weight
from platform_plugins.kernels.quantized.weight import INT4, INT8, PackedWeight

GGUF_NAMES = [encoding.name for encoding in GGUF_TYPES]


def oracle(weight):
    kind = gguf.GGMLQuantizationType[weight.encoding.name]
    data = weight.data.contiguous().numpy()
    return torch.from_numpy(gguf.quants.dequantize(data, kind))


@pytest.mark.parametrize("name", GGUF_NAMES)
def test_equals_gguf_to_the_bit(name):
    encoding = ENCODINGS[name]
    sizes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert (encoding.block_weights, encoding.block_bytes) == sizes
    weight = random_weight(name, 33, 768, seed=0, num_experts=2)
    # The second is a view with gaps, and the third may start at an odd address.
    for part in (weight, weight.columns(256, 768), weight.expert(1).rows(slice(1, 2))):
        assert torch.equal(dequantize(part), oracle(part))


@pytest.mark.parametrize("name", [name for name in GGUF_NAMES if name != "MXFP4"])
def test_negative_tiny_and_broken_scales_equal_gguf_too(name):
    weight = random_weight(name, 512, 256, seed=0)
    generator = torch.Generator().manual_seed(0)
    weight.data.random_(0, 256, generator=generator)
    with np.errstate(invalid="ignore"):
        expected = oracle(weight)
    assert not expected.isfinite().all()
    torch.testing.assert_close(
        dequantize(weight), expected, rtol=0, atol=0, equal_nan=True
    )


def test_int4_keeps_even_columns_in_the_low_half():
    data = torch.tensor([[0x21, 0xF0]], dtype=torch.uint8)
    weight = PackedWeight(INT4, data, torch.tensor([[2.0, 0.5]]).half())
    assert dequantize(weight).tolist() == [[-14, -12, -4, 3.5]]
    zeros = torch.tensor([[1, 16]], dtype=torch.uint8)
    assert dequantize(replace(weight, zeros=zeros)).tolist() == [[0, 2, -8, -0.5]]


def test_int8_is_unsigned_and_may_pass_65504():
    data = torch.tensor([[0, 128, 255]], dtype=torch.uint8)
    weight = PackedWeight(INT8, data, torch.tensor([[1024.0]]).half())
    assert dequantize(weight).tolist() == [[-131072, 0, 130048]]


@pytest.mark.parametrize("name", ENCODINGS)
def test_samples_look_like_weights(name):
    weight = random_weight(name, 64, 512, seed=1, group_size=32)
    assert 0.02 < dequantize(weight).std() < 0.1
    assert dequantize(weight.rows(slice(0))).shape == (0, 512)


@pytest.mark.parametrize("name", ENCODINGS)
def test_nothing_is_read_from_the_device(name):
    weight = random_weight(name, 4, 256, seed=0).to(torch.device("meta"))
    assert dequantize(weight).shape == (4, 256)


def test_only_code_books_need_the_gguf_package():
    script = """
import sys
from platform_plugins.kernels.quantized import portable, samples
for name in ("int4", "Q4_K", "IQ4_XS"):
    portable.dequantize(samples.random_weight(name, 1, 256, seed=0))
assert not {"gguf", "vllm"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
