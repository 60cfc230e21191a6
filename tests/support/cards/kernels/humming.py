"""Humming's dense matmul. Its own heuristics decide whether K is split."""

import json
import types
from functools import cache

import torch

from tests.support.cards.kernels import stands_in_for
from tests.support.cards.kernels.integers import dequantize, matmul, pack, unpack


def install(card):
    import humming.device
    import humming.ops
    import humming.transform

    version = int(card.architecture[3:])
    info = types.SimpleNamespace(
        index=0,
        name=card.name,
        is_ppu=False,
        sm_version=version,
        sm_major=version // 10,
        sm_minor=version % 10,
        sm_count=card.num_cores,
        max_smem_size=card.shared_memory_kib << 10,
        max_threads_per_sm={75: 1024, 86: 1536, 89: 1536}.get(version, 2048),
        max_registers_per_sm=65536,
        l2_cache_size=(4 if version == 75 else 50) << 20,
        l2_cache_size_mb=4 if version == 75 else 50,
        memory_bandwidth_gbps=320,
        tensorcore_tops={"float16": 65, "bfloat16": 65},
    )
    extension = types.SimpleNamespace(_DeviceInfo=lambda index: info)
    humming.device._get_device_info_extension = lambda: extension
    stock = humming.device.DeviceInfo.__new__
    humming.device.DeviceInfo.__new__ = lambda cls, index=None: stock(cls, 0)
    torch.cuda.device.__enter__ = torch.cuda.device.__exit__ = lambda *_: None

    humming.transform.transform_humming_tensors = lambda config, tensors, **_: (
        humming.transform.check_and_pad_tensors(config, tensors)
    )
    humming.ops.humming_gemm = _launch
    humming.ops.convert_weight = _to_sign_and_magnitude
    humming.ops.unpack_weight = lambda words, bits, dtype=torch.int32: unpack(
        words, bits
    ).to(dtype)
    humming.ops.pack_weight = pack


def _to_sign_and_magnitude(words, source, _target, inplace=False, check_only=False):
    """As convert_weight.cuh."""
    bits = int(source.removeprefix("uint"))
    middle = 2 ** (bits - 1)
    values = unpack(words, bits).long() - middle
    if check_only:
        return (values > -middle).all().int()
    codes = (values.abs() + middle * (values < 0)).unflatten(-1, (-1, 32 // bits))
    return (codes << torch.arange(0, 32, bits)).sum(-1).int()


def _launch(*, layer_config, compute_config, inputs, weight, weight_scale, **rest):
    tensors = inputs, weight, weight_scale, rest["zero_point"], rest["bias"]
    sizes = len(weight) - _parsed(layer_config)["pad_shape_n"]
    return torch.ops.simulated.humming(*tensors, layer_config, compute_config, sizes)


@torch.compiler.assume_constant_result
def _parsed(config):
    return json.loads(config)


@stands_in_for(
    "simulated::humming",
    "(Tensor x, Tensor w, Tensor scales, Tensor? zeros, Tensor? bias, str layer,"
    " str compute, int n) -> Tensor",
)
def humming_gemm(x, w, scales, zeros, bias, layer, compute, n):
    bits = 32 * w.shape[1] // json.loads(layer)["shape_k"]
    has_zeros = json.loads(layer)["has_zero_point"]
    zeros = unpack(zeros.T, bits).T if has_zeros else 2 ** (bits - 1)
    codes = unpack(w, bits)
    if "e0m" in json.loads(layer)["b_dtype"]:
        codes = torch.where(codes >= zeros, 2 * zeros - codes, codes + zeros)
    weight = dequantize(codes, scales, zeros)[:n, : x.shape[1]]
    # Stream-K rounds each slice's sum, and adds those up in the output.
    streams = _tuning(layer, compute, len(x)).get("use_stream_k")
    return matmul(
        x, weight, None if bias is None else bias[:n], 512 if streams else None
    )


@torch.library.register_fake("simulated::humming")
def _result(x, w, scales, zeros, bias, layer, compute, n):
    return x.new_empty(x.shape[0], n)


@cache
def _tuning(layer, compute, num_tokens):
    from humming.tune import get_heuristics_config

    return get_heuristics_config(json.loads(layer), num_tokens, **json.loads(compute))
