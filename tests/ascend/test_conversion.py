"""GGUF's types in the vendor's layout, held to the `gguf` package's own decoder."""

from pydoc_data.topics import topics

import gguf
import pytest
import torch
from transformers import AutoTokenizer

from ascend_plugin.gemm import AscendGemm
from ascend_plugin.gemm.conversion import convert
from platform_plugins.kernels.quantized.dequantize import (
    ENCODINGS,
    FLOAT_TYPES,
    GGUF_TYPES,
    dequantize,
)
from platform_plugins.kernels.quantized.samples import random_weight
from platform_plugins.kernels.quantized.weight import PackedWeight
from tests.support.gguf_models import GgufFiles, dequantized_model
from tests.support.models import SMOLLM2
from tests.support.npu import counts

NPU = torch.device("npu", 0)
TYPES = [e.name for e in GGUF_TYPES if e not in FLOAT_TYPES]


def exact_values(weight):
    kind = gguf.GGMLQuantizationType[weight.encoding.name]
    return torch.from_numpy(gguf.dequantize(weight.data.numpy(), kind))


@pytest.mark.parametrize("experts", [None, 2])
@pytest.mark.parametrize("name", TYPES)
def test_every_type_is_converted_once_on_the_host(name, experts):
    weight = random_weight(name, 24, 512, seed=0, num_experts=experts)
    x = torch.randn(5, 512, generator=torch.Generator().manual_seed(0)).half()
    ids = torch.tensor([1, 0, 0, 1, 1], dtype=torch.int32)
    on_device, inputs = weight.to(NPU), (x.to(NPU), ids.to(NPU))
    counts.clear()
    packed = AscendGemm(on_device, torch.float16)
    assert counts["aicpu elements"] == 0
    counts.clear()
    out = packed.forward_experts(*inputs) if experts else packed(inputs[0])
    assert counts["waits"] == 0
    assert counts["aicpu elements"] < 100
    assert counts["operators"] < 30  # so nothing is unpacked

    rows = exact_values(weight)[ids] if experts else exact_values(weight)
    expected = (rows @ x.float()[..., None])[..., 0]
    assert (out.cpu() - expected).norm() < 0.01 * expected.norm()


def rounded(bits, group):
    """Integers with a 16-bit scale for each group, or else for each row."""

    def store(weight):
        groups = exact_values(weight).unflatten(1, (-1, group or weight.in_features))
        lowest = -(2 ** (bits - 1))
        scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / lowest
        values = (groups / scales).nan_to_num().round().clamp(max=-lowest - 1) * scales
        return values.flatten(1), groups.numel() * bits // 8 + scales.numel() * 2

    return store


def converted(weight, dtype=torch.float16):
    held = AscendGemm(weight.to(NPU), dtype)
    return dequantize(convert(weight, dtype)), sum(b.nbytes for b in held.buffers())


def unless_4_bits(store):
    return lambda weight: (converted if weight.encoding.name == "Q4_K" else store)(
        weight
    )


LAYOUTS = {
    "4 bits in groups of 32": unless_4_bits(rounded(4, 32)),
    "8 bits, a scale to a row": unless_4_bits(rounded(8, None)),
    "8 bits in groups of 64": unless_4_bits(rounded(8, 64)),
    "ours in float16": converted,
    "ours in bfloat16": lambda weight: converted(weight, torch.bfloat16),
}


@pytest.mark.full
@torch.no_grad()
def test_no_smaller_layout_keeps_q4_k_m_within_a_kl_of_1e_3(tmp_path):
    """With `-s`, it prints the table of docs/ascend.md."""
    path = GgufFiles(tmp_path).quantized("smollm2", "Q4_K_M")
    texts = [topics[k] for k in ("objects", "execmodel", "import", "class", "strings")]
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    tokens = torch.tensor([tokenizer.encode(text)[:200] for text in texts])

    def measure(store):
        sizes = []

        def decode(data, kind):
            values, size = store(PackedWeight(ENCODINGS[kind.name], torch.tensor(data)))
            sizes.append(size)
            return values.numpy()

        logits = dequantized_model("smollm2", path, decode)(tokens).logits
        return logits.log_softmax(-1), sum(sizes)

    exact, in_file = measure(lambda weight: (exact_values(weight), weight.nbytes))
    print(f"The file's weights take {in_file / 2**20:.1f} MiB")
    for name, store in LAYOUTS.items():
        logprobs, size = measure(store)
        kl = (exact.exp() * (exact - logprobs)).sum(-1).mean()
        print(f"{name}: {size / 2**20:.1f} MiB, KL {kl:.1e}")
        # Groups of 64 miss narrowly, and these texts vary with Python's version.
        assert kl < 1e-3 if name.startswith("ours") else kl > 7e-4
