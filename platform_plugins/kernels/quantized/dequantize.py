"""Any packed weight to float32, on any device."""

import torch

from platform_plugins.kernels.quantized.code_book_types import (
    CODE_BOOK_TYPES,
    code_book,
)
from platform_plugins.kernels.quantized.fields import bit_fields, read_as
from platform_plugins.kernels.quantized.scalar_types import SCALAR_TYPES
from platform_plugins.kernels.quantized.weight import INT4, INT8, Encoding, PackedWeight

FLOAT_TYPES = {
    Encoding("F32", 1, 4): torch.float32,
    Encoding("F16", 1, 2): torch.float16,
    Encoding("BF16", 1, 2): torch.bfloat16,
}
ENCODINGS: dict[str, Encoding] = {
    encoding.name: encoding
    for encoding in (INT4, INT8, *FLOAT_TYPES, *SCALAR_TYPES, *CODE_BOOK_TYPES)
}


def dequantize(weight: PackedWeight) -> torch.Tensor:
    """float32 [out_features, in_features], after [num_experts] if it has them.

    Columns stay in their stored order. The first call for an IQ type or MXFP4 copies a
    table to the device; after that a graph can capture it.
    """
    encoding = weight.encoding
    shape = (*weight.data.shape[:-1], weight.in_features)
    if weight.data.numel() == 0:
        return weight.data.new_empty(shape, dtype=torch.float32)
    if encoding in (INT4, INT8):
        return _dequantize_integers(weight)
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


def unpacks_on(device: torch.device) -> torch.device:
    """Where to unpack its weights: only GPUs are quicker with bytes than their host."""
    return device if device.type == "cuda" else torch.device("cpu")
