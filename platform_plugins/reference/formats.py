"""A quantized matrix's values, by plain arithmetic that shares nothing with a kernel.

The tensors' names and shapes tell the format, since settings can differ by module.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import gguf
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

from platform_plugins.reference import Unavailable

Tensors = Mapping[str, torch.Tensor]
"""One module's, by the last part of their names."""

METHODS = (
    "auto-round",
    "awq",
    "compressed-tensors",
    "fp8",
    "gpt_oss_mxfp4",
    "gptq",
    "modelopt",
    "mxfp4",
)
MATRICES = ("weight", "weight_packed", "qweight")
_SCALES = ("weight_scale", "weight_scale_inv")
# The output channels that an AWQ word holds, from its lowest bits up.
_AWQ_ORDER = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7], device="cpu")


def is_quantized(names: set[str]) -> bool:
    return bool(names & {*MATRICES[1:], *_SCALES})


def dequantize(tensors: Tensors, settings: Mapping[str, Any]) -> torch.Tensor:
    """float32 [out_features, in_features]."""
    if "pre_quant_scale" in tensors:
        raise Unavailable("it cannot read a pre_quant_scale")
    if "qweight" not in tensors:
        return _scaled(tensors, settings)
    if tensors["qweight"].shape[1] < tensors["scales"].shape[1]:
        return _awq(tensors, settings)
    return _gptq(tensors, settings)


def dequantize_gguf(rows: torch.Tensor, encoding: torch.Tensor) -> torch.Tensor:
    kind = gguf.GGMLQuantizationType(int(encoding))
    return torch.tensor(gguf.dequantize(rows.contiguous().numpy(), kind)).float()


def _awq(tensors: Tensors, settings: Mapping[str, Any]) -> torch.Tensor:
    integers, zeros = (
        _fields(tensors[name], 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER.argsort()]
        for name in ("qweight", "qzeros")
    )
    groups = _groups(len(integers), len(zeros), settings)
    values = (integers - zeros[groups]).flatten(1)
    return (values * tensors["scales"].float()[groups]).T


def _gptq(tensors: Tensors, settings: Mapping[str, Any]) -> torch.Tensor:
    scales, words = tensors["scales"].float(), tensors.get("qzeros")
    bits = settings["bits"]
    if words is not None:
        bits = 32 * words.shape[1] // scales.shape[1]
    if bits not in (2, 4, 8):
        raise Unavailable(f"it cannot read {bits}-bit GPTQ")
    zeros = torch.full_like(scales, 2 ** (bits - 1))
    is_symmetric = "sym" in settings and all(settings_named("sym", settings))
    if words is not None and not is_symmetric:
        layouts = settings.get("checkpoint_format"), settings.get("packing_format")
        if not {"gptq_v2", "auto_round"} & set(layouts):
            # One was taken from each field of the whole word, with borrows.
            words = words + sum(1 << shift for shift in range(0, 32, bits))
        zeros = _fields(words, bits)[:, : scales.shape[1]]
    integers = _fields(tensors["qweight"].T, bits).T
    groups = _groups(len(integers), len(scales), settings)
    if any(settings_named("desc_act", settings)) and "g_idx" in tensors:
        groups = tensors["g_idx"].long()
    return ((integers - zeros[groups]) * scales[groups]).T


def _scaled(tensors: Tensors, settings: Mapping[str, Any]) -> torch.Tensor:
    """compressed-tensors, FP8 and ModelOpt."""
    stored = tensors["weight_packed" if "weight_packed" in tensors else "weight"]
    scales = next(tensors[name] for name in _SCALES if name in tensors)
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales
    zeros = tensors.get("weight_zero_point")
    if stored.dtype == torch.int32:
        shape = torch.Size(tensors["weight_shape"].tolist())
        bits = 32 * stored.shape[1] // shape[1]
        stored = unpack_from_int32(stored, bits, shape)
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = unpack_from_int32(zeros, bits, scales.shape, packed_dim=0)
    elif stored.dtype == torch.uint8:
        stored = unpack_fp4_from_uint8(stored, len(stored), 2 * stored.shape[1])

    def for_each_weight(table: torch.Tensor) -> torch.Tensor:
        table = table.float().reshape(table.shape[0] if table.ndim else 1, -1)
        rows = _groups(stored.shape[0], table.shape[0], settings)
        columns = _groups(stored.shape[1], table.shape[1], settings)
        if "weight_g_idx" in tensors and tensors["weight_g_idx"].min() >= 0:
            columns = tensors["weight_g_idx"].long()
        return table[rows][:, columns]

    values = stored.float()
    if zeros is not None:
        values -= for_each_weight(zeros)
    values *= for_each_weight(scales)
    if "weight_scale_2" in tensors:
        values *= for_each_weight(tensors["weight_scale_2"])
    if "weight_global_scale" in tensors:
        values /= for_each_weight(tensors["weight_global_scale"])
    return values


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """int32 [rows, n] to int16 [rows, n * 32 / bits], lowest bits first."""
    fields = [(words >> shift & 2**bits - 1).short() for shift in range(0, 32, bits)]
    return torch.stack(fields, dim=-1).flatten(1)


def _groups(size: int, count: int, settings: Mapping[str, Any]) -> torch.Tensor:
    """Each index's group. Only the settings can tell that the last one is short."""
    stated = list(settings_named("group_size", settings))
    for name in ("weight_block_size", "block_structure"):
        stated += [n for block in settings_named(name, settings) for n in block or ()]
    fitting = [n for n in stated if n and n > 0 and math.ceil(size / n) == count]
    even = math.ceil(size / count)
    return torch.arange(size) // (
        even if even in fitting or not fitting else fitting[0]
    )


def settings_named(name: str, settings: Mapping[str, Any]) -> Iterator[Any]:
    """At any depth."""
    for key, value in settings.items():
        if key == name:
            yield value
        elif isinstance(value, Mapping):
            yield from settings_named(name, value)
