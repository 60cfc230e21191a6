"""Any packed weight to float32, on any device."""

import torch

from platform_plugins.kernels.quantized.code_book_types import (
    CODE_BOOK_TYPES,
    code_book,
)
from platform_plugins.kernels.quantized.fields import (
    bit_fields,
    read_as,
    scale_groups,
    table,
)
from platform_plugins.kernels.quantized.scalar_types import FP4_LEVELS, SCALAR_TYPES
from platform_plugins.kernels.quantized.weight import (
    FP8,
    INT4,
    INT8,
    NVFP4,
    Encoding,
    PackedWeight,
)

FLOAT_TYPES = {
    Encoding("F32", 1, 4): torch.float32,
    Encoding("F16", 1, 2): torch.float16,
    Encoding("BF16", 1, 2): torch.bfloat16,
}
GGUF_TYPES = (*FLOAT_TYPES, *SCALAR_TYPES, *CODE_BOOK_TYPES)
ENCODINGS: dict[str, Encoding] = {
    encoding.name: encoding for encoding in (INT4, INT8, FP8, NVFP4, *GGUF_TYPES)
}
# By table, since most cards cannot convert a float8.
_FP8_LEVELS = tuple(
    torch.arange(256, device="cpu").byte().view(torch.float8_e4m3fn).float().tolist()
)


def as_packed(floats: torch.Tensor) -> PackedWeight:
    (encoding,) = (each for each, dtype in FLOAT_TYPES.items() if dtype == floats.dtype)
    return PackedWeight(encoding, floats.contiguous().view(torch.uint8))


def dequantize(weight: PackedWeight) -> torch.Tensor:
    """float32 [out_features, in_features], after [num_experts] if it has them.

    Columns stay in their stored order. The first call for an IQ type or small floats
    copies a table to the device; after that a graph can capture it.
    """
    encoding = weight.encoding
    shape = (*weight.data.shape[:-1], weight.in_features)
    if weight.data.numel() == 0:
        return weight.data.new_empty(shape, dtype=torch.float32)
    if encoding in (INT4, INT8):
        return _dequantize_integers(weight)
    if encoding in (FP8, NVFP4):
        return _dequantize_small_floats(weight)
    if encoding in FLOAT_TYPES:
        return read_as(weight.data, FLOAT_TYPES[encoding]).float()
    blocks = weight.data.reshape(-1, encoding.block_bytes)
    if encoding in SCALAR_TYPES:
        return SCALAR_TYPES[encoding](blocks).multiply().reshape(shape)
    book = code_book(encoding.name, blocks.device)
    return CODE_BOOK_TYPES[encoding](blocks).multiply(book).reshape(shape)


def _dequantize_integers(weight: PackedWeight) -> torch.Tensor:
    assert weight.scales is not None
    if weight.encoding == INT4:
        codes, middle = bit_fields(weight.data, 4), 8
    else:
        codes, middle = weight.data, 128
    groups = codes.float().unflatten(-1, (weight.scales.shape[-1], -1))
    groups -= middle if weight.zeros is None else weight.zeros.float().unsqueeze(-1)
    groups *= weight.scales.float().unsqueeze(-1)
    return groups.flatten(-2)


def _dequantize_small_floats(weight: PackedWeight) -> torch.Tensor:
    assert weight.scales is not None
    data, scales = weight.data, weight.scales.float()
    float8 = table(_FP8_LEVELS, data.device)
    if weight.encoding == FP8:
        return scale_groups(float8[data.int()], scales)
    blocks = data.unflatten(-1, (-1, NVFP4.block_bytes))
    codes = bit_fields(blocks[..., 1:], 4).flatten(-2)
    values = table(FP4_LEVELS, data.device)[codes.int()]
    return scale_groups(values, float8[blocks[..., 0].int()] * scales)


def unpacks_on(device: torch.device) -> torch.device:
    """Where to unpack its weights: only GPUs are quicker with bytes than their host."""
    return device if device.type == "cuda" else torch.device("cpu")
