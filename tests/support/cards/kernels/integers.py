"""What the stand-ins for quantized matmuls share."""

import functools

import torch

# The nibble of an int32 that holds each of eight values, after a kernel's shuffle.
INTERLEAVED = [0, 4, 1, 5, 2, 6, 3, 7]


def unpack(words, bits, order=slice(None)):
    """Along the last dimension, lowest bits first."""
    shifts = torch.arange(0, 32, bits)[order]
    return ((words[..., None] >> shifts) & (2**bits - 1)).flatten(-2)


def pack(values, bits, order=slice(None)):
    shifts = torch.arange(0, 32, bits)[order]
    return (values.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int()


def dequantize(integers, scales, zeros):
    """integers: [n, k]. scales, and zeros unless that is one number: [n, groups]."""
    groups = integers.unflatten(1, (scales.shape[1], -1))
    zeros = zeros[..., None] if torch.is_tensor(zeros) else zeros
    return ((groups - zeros) * scales[..., None].float()).flatten(1)


def matmul(x, weight, bias=None, narrow_every=None):
    """Sums in fp32, but for a running total in `x`'s type after so many terms."""
    size = narrow_every or x.shape[-1]
    parts = zip(x.float().split(size, -1), weight.float().split(size, -1), strict=True)
    sums = functools.reduce(torch.add, ((a @ b.T).to(x.dtype) for a, b in parts))
    return sums if bias is None else sums + bias
