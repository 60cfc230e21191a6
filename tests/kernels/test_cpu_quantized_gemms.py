"""Each of the CPU's quantized matmuls against a float64 one."""

import functools
import math
from dataclasses import replace

import gguf
import pytest
import torch

from cpu_plugin import HARDWARE
from cpu_plugin.quantized import library, native, panels
from cpu_plugin.quantized.native import NativeGemm
from cpu_plugin.quantized.rows import READABLE
from platform_plugins.kernels.quantized import portable
from platform_plugins.kernels.quantized.dequantize import (
    ENCODINGS,
    FLOAT_TYPES,
    dequantize,
)
from platform_plugins.kernels.quantized.samples import random_weight
from platform_plugins.kernels.quantized.weight import INT4, PackedWeight

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
GEMMS = [kernel.load() for kernel in HARDWARE.quantized_gemms]
each_gemm = pytest.mark.parametrize("gemm", GEMMS)


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    monkeypatch.setattr(portable, "_CPU_SLICE", 1 << 15)
    monkeypatch.setattr(panels, "_SLICE_WEIGHTS", 1 << 15)


def make(gemm, weight, dtype=torch.float16):
    if gemm is NativeGemm and weight.encoding.name not in READABLE:
        pytest.skip(gemm.objection(weight, dtype))
    assert gemm.objection(weight, dtype) is None
    return gemm(weight, dtype)


def activations(*shape, dtype=torch.float16):
    """In 16 bits they lie on a grid that `native` keeps, so that it rounds none."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return (x if dtype == torch.float32 else (x * 4096).round() / 4096).to(dtype)


def rounded_once(output, exact):
    # Half a step of the output type, plus the noise of an fp32 sum.
    bound = exact.abs() * torch.finfo(output.dtype).eps / 2 + 2e-5
    return output.shape == exact.shape and bool(((output - exact).abs() <= bound).all())


def check_against_float64(gemm, weight, dtype, token_counts=(0, 1, 7)):
    layer, matrix = make(gemm, weight, dtype), dequantize(weight)
    bias = activations(weight.out_features, dtype=dtype)
    for num_tokens in token_counts:
        x = activations(num_tokens, weight.in_features, dtype=dtype)
        exact = x.double() @ matrix.double().T
        output, wide = layer(x, bias), layer(x, out_dtype=torch.float32)
        assert (output.dtype, wide.dtype) == (dtype, torch.float32)
        assert rounded_once(output, exact + bias), num_tokens
        assert rounded_once(wide, exact), num_tokens
    ids = torch.arange(weight.out_features, dtype=torch.int32).flip(0)
    assert torch.equal(layer.lookup(ids), matrix[ids].to(dtype))
    assert layer.lookup(ids[:0]).shape == (0, weight.in_features)


@each_gemm
@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_encoding(gemm, name, dtype):
    weight = random_weight(name, 83, 768, seed=0, group_size=64)
    check_against_float64(gemm, weight, dtype)


@each_gemm
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_remainder_of_tokens_on_a_long_row(gemm, dtype):
    weight = random_weight("Q5_0", 67, 4128, seed=0)
    check_against_float64(gemm, weight, dtype, (*range(8), 121, 250))


@each_gemm
@pytest.mark.parametrize("name", ["int4", "int8"])
@pytest.mark.parametrize("scale_dtype", DTYPES)
@pytest.mark.parametrize(
    ("group_size", "symmetric"), [(16, False), (96, True), (None, False), (None, True)]
)
def test_integer_groups_and_scales(gemm, name, scale_dtype, group_size, symmetric):
    settings = {"group_size": group_size, "symmetric": symmetric}
    weight = random_weight(name, 17, 288, seed=0, scale_dtype=scale_dtype, **settings)
    check_against_float64(gemm, weight, torch.bfloat16)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_the_bound_rejects_16_bit_sums(dtype):
    matrix = dequantize(random_weight("Q5_0", 67, 4128, seed=0))
    x = activations(1, 4128, dtype=dtype)
    halves = zip(x.chunk(2, dim=1), matrix.chunk(2, dim=1), strict=True)
    narrow = sum((part.float() @ columns.T).to(dtype) for part, columns in halves)
    assert not rounded_once(narrow, x.double() @ matrix.double().T)


@each_gemm
@pytest.mark.parametrize("num_tokens", [1, 5])
def test_sums_may_pass_65504_but_results_may_not(gemm, num_tokens):
    x = torch.zeros(num_tokens, 512, dtype=torch.float16)
    x[:, 0], x[:, 32] = 40_000, 38_400
    data = torch.full((2, 256), 0x88, dtype=torch.uint8)
    data[:, 0], data[:, 16] = 0x8A, torch.tensor([0x86, 0x8A])
    layer = make(gemm, PackedWeight(INT4, data, torch.ones(2, 4).half()))
    assert layer(x).tolist() == [[3200, torch.inf]] * num_tokens
    assert layer(x, out_dtype=torch.float32).tolist() == [[3200, 156_800]] * num_tokens


@each_gemm
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_bad_value_spoils_its_own_outputs_and_no_others(gemm, value):
    weight = random_weight("int4", 20, 64, seed=0, group_size=32)
    weight.scales[5, 1] = value
    layer, x = make(gemm, weight), activations(5, 64)
    x[1, 40] = value
    expected = torch.ones(5, 20, dtype=torch.bool)
    expected[1], expected[:, 5] = False, False
    assert torch.equal(layer(x).isfinite(), expected)
    assert torch.equal(
        torch.cat([layer(row) for row in x.split(1)]).isfinite(), expected
    )


@each_gemm
@pytest.mark.parametrize("name", ["F16", "BF16", "F32"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_so_does_a_bad_plain_weight(gemm, name, dtype, value):
    weight = random_weight(name, 20, 64, seed=0)
    weight.data.view(FLOAT_TYPES[weight.encoding])[5, 37] = value
    for x in (activations(count, 64, dtype=dtype) for count in (1, 9)):
        is_finite = make(gemm, weight, dtype)(x).isfinite()
        assert torch.equal(is_finite, (torch.arange(20) != 5).expand(len(x), -1))


def experts_in_float64(x, weight, ids):
    every = x.double() @ dequantize(weight).double().mT
    return every[ids.long(), torch.arange(len(x))] * (ids >= 0).unsqueeze(1)


@each_gemm
@pytest.mark.parametrize("name", ["int4", "Q6_K", "IQ2_S", "F16", "BF16", "F32"])
@pytest.mark.parametrize("ids", [[], [-1], [3, 0, -1, 3], [2, -1, 0, 2] * 70 + [1]])
def test_experts(gemm, name, ids):
    weight = random_weight(name, 70, 256, seed=0, group_size=32, num_experts=4)
    x, ids = activations(len(ids), 256), torch.tensor(ids, dtype=torch.int32)
    exact = experts_in_float64(x, weight, ids)
    x[ids < 0] = torch.nan
    output = make(gemm, weight).forward_experts(x, ids)
    assert output.dtype == x.dtype
    assert rounded_once(output, exact)


@pytest.mark.parametrize("ids", [[3, -1], [2, -1, 0, 2, 1]])
def test_the_experts_path_for_accelerators(ids):
    weight = random_weight("int4", 20, 64, seed=0, group_size=32, num_experts=4)
    x, ids = activations(len(ids), 64, dtype=torch.float32), torch.tensor(ids)
    output = portable._multiply_experts_unread(x, weight, ids)
    assert rounded_once(output, experts_in_float64(x, weight, ids))
    # A meta tensor has no values, so any read from the device would raise.
    meta = torch.device("meta")
    portable._multiply_experts_unread(x.to(meta), weight.to(meta), ids.to(meta))


@each_gemm
def test_strided_inputs(gemm):
    layer = make(gemm, random_weight("Q4_0", 8, 64, seed=0), torch.float32)
    x = activations(3, 128, dtype=torch.float32)[:, ::2]
    torch.testing.assert_close(layer(x), layer(x.contiguous()))


@each_gemm
def test_bad_indices_and_widths_raise(gemm):
    weight = random_weight("Q4_0", 5, 32, seed=0, num_experts=2)
    with pytest.raises(IndexError):
        make(gemm, weight).forward_experts(activations(1, 32), torch.tensor([2]))
    layer = make(gemm, weight.expert(0))
    with pytest.raises(IndexError):
        layer.lookup(torch.tensor([5]))
    with pytest.raises((ValueError, RuntimeError)):
        layer(activations(1, 16))


@each_gemm
def test_traces_as_one_graph(gemm):
    weight = random_weight("Q4_0", 32, 32, seed=0, num_experts=2)
    dense, experts = make(gemm, weight.expert(0)), make(gemm, weight)

    def model(ids, bias):
        return experts.forward_experts(dense(dense.lookup(ids), bias), ids % 2)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = torch.tensor([3, 8, 1]), activations(32)
    assert torch.equal(compiled(*inputs), model(*inputs))


@pytest.mark.parametrize("name", READABLE)
def test_weights_stay_packed(name):
    weight = random_weight(name, 512, 1024, seed=0, group_size=32)
    layer = make(NativeGemm, weight)
    assert sum(buffer.nbytes for buffer in layer.buffers()) <= 1.12 * weight.nbytes
    assert not layer.state_dict()


@pytest.mark.parametrize(
    ("weight", "cause"),
    [
        (random_weight("TQ1_0", 1, 256, seed=0), "does not read TQ1_0"),
        (random_weight("int8", 1, 48, seed=0), "multiple of 32 input features"),
        (random_weight("int4", 1, 32, seed=0, group_size=8), "group size"),
        (random_weight("int4", 1, 32, seed=0, scale_dtype=torch.float64), "float64"),
    ],
)
def test_what_native_refuses_the_last_kernel_serves(weight, cause):
    assert cause in NativeGemm.objection(weight, torch.float16)
    check_against_float64(GEMMS[-1], weight, torch.float16)


@pytest.mark.full
@pytest.mark.parametrize("capability", ["AVX2", "DEFAULT"])
def test_builds_for_narrower_vectors(capability, monkeypatch):
    """DEFAULT has no intrinsics, so it is the source that Arm compiles."""
    here = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX2" and here != "AVX512":
        pytest.skip("the other tests cover this CPU's widest vectors")
    build_anew(monkeypatch, capability)
    for name in READABLE:
        weight = random_weight(name, 19, 512, seed=0, group_size=32)
        check_against_float64(NativeGemm, weight, torch.float32)
    every_half = torch.arange(1 << 16).to(torch.int16).view(torch.float16)
    weight = random_weight("int4", 64, 16 << 10, seed=0, group_size=16)
    weight = replace(weight, scales=every_half.view(64, -1))
    rows = NativeGemm(weight, torch.float32).lookup(torch.arange(64))
    expected = dequantize(weight)
    # code * scale - zero * scale is NaN, not infinite, where the scale is infinite.
    assert torch.equal(rows.isfinite(), expected.isfinite())
    assert torch.equal(rows[rows.isfinite()], expected[expected.isfinite()])


def build_anew(monkeypatch, capability=None):
    build = functools.partial(library.Library, capability=capability)
    monkeypatch.setattr(library, "load", functools.cache(build))
    uncached = library.why_unavailable.__wrapped__
    monkeypatch.setattr(library, "why_unavailable", functools.cache(uncached))


@pytest.mark.parametrize("name", ["int4", "Q4_K", "Q6_K", "Q8_0", "IQ4_NL", "MXFP4"])
@pytest.mark.parametrize("num_tokens", [1, 9])
@pytest.mark.parametrize("massive", [1, 100, 10_000])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float16, 1), (torch.bfloat16, 1e-20), (torch.bfloat16, 1e30)],
)
def test_inputs_are_rounded_more_finely_than_float16_does(
    name, num_tokens, massive, dtype, size
):
    weight = random_weight(name, 83, 512, seed=0, group_size=32)
    real = activations(num_tokens, 512, dtype=torch.float32)
    real[:, 5::64] *= massive
    x, matrix = (real * size).to(dtype), dequantize(weight).double()
    output = NativeGemm(weight, dtype)(x, out_dtype=torch.float32)
    error = (output - x.double() @ matrix.T).norm() / size
    assert error < ((real.half() - real).double() @ matrix.T).norm()


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q8_0", "MXFP4"])
@pytest.mark.parametrize("num_tokens", [1, 9])
@pytest.mark.parametrize("rows", [slice(40, 41), slice(None)], ids=["one", "all"])
def test_huge_weights_read_small_inputs_exactly(name, num_tokens, rows, monkeypatch):
    weight = random_weight(name, 83, 512, seed=0)
    matrix = dequantize(weight)
    # A quantizer leaves nothing but the huge weight in its group.
    matrix[rows, :32] = 0
    matrix[rows, 0] = 500
    blocks = gguf.quantize(matrix.numpy(), gguf.GGMLQuantizationType[name])
    weight = replace(weight, data=torch.from_numpy(blocks))
    x = activations(num_tokens, 512)
    x[:, 0] *= 2**-12
    exact = x.double() @ dequantize(weight).double().T

    def error():
        output = NativeGemm(weight, x.dtype)(x, out_dtype=torch.float32)
        return (output - exact)[:, 40].norm() / exact[:, 40].norm()

    assert error() < 2**-11
    if library.load(panels.format_of(weight)).lanes > 4:  # or it never rounds
        monkeypatch.setattr(native, "_WIDEST_SPREAD", math.inf)
        assert error() > 2**-11


@pytest.mark.parametrize("name", READABLE)
def test_only_uneven_scales_count_as_a_spread(name):
    weight = random_weight(name, 83, 512, seed=0, group_size=32)
    weight.data[20:] = 0  # padding
    assert 1 <= panels.pack(weight, 8).scale_spread < 10


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "IQ4_NL", "int8"])
@pytest.mark.parametrize("num_tokens", [1, 9])
def test_the_largest_products_fit_an_integer_sum(name, num_tokens):
    weight = random_weight(name, 16, 256, seed=0, group_size=32)
    weight.data.view(-1, weight.encoding.block_bytes)[:, -16:] = 255
    x = torch.full((num_tokens, 256), -65504, dtype=torch.float16)
    output = NativeGemm(weight, x.dtype)(x, out_dtype=torch.float32)
    exact = x.double() @ dequantize(weight).double().T
    assert (output - exact).norm() < 1e-6 * exact.norm()


def objection_in_a_new_process(monkeypatch):
    build_anew(monkeypatch)
    return NativeGemm.objection(random_weight("Q4_0", 1, 32, seed=0), torch.float16)


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("no-such-cc", "needs a C compiler and found no 'no-such-cc'"),
        ("cc -include absent.h", "absent.h"),
    ],
)
def test_a_failed_build_is_an_objection(compiler, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    assert cause in objection_in_a_new_process(monkeypatch)
    assert not list(tmp_path.glob("*/*"))


def test_an_unusable_cache_is_an_objection(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "file"))
    assert "set VLLM_CACHE_ROOT" in objection_in_a_new_process(monkeypatch)


def test_a_cached_build_needs_no_compiler(monkeypatch):
    assert objection_in_a_new_process(monkeypatch) is None
    monkeypatch.setenv("CC", "no-such-cc")
    assert objection_in_a_new_process(monkeypatch) is None
