"""Holds a kernel's output to a float64 reference."""

from collections.abc import Sequence

import torch

from platform_plugins.kernels.conformance.runner import Mismatch

# A few roundings to the type. The bound is on the worst row, not on the average.
TOLERANCES = {torch.float32: 5e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}

_MARGIN = 16  # keeps rows aligned as a kernel would usually find them
_UNWRITTEN = -12288.0  # exact in every dtype


class PaddedOutput:
    """An output with a margin around each of its rows, where stray writes show."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        width = torch.Size(shape[1:]).numel()
        self._buffer = torch.empty(
            shape[0] + 2, width + 2 * _MARGIN, dtype=dtype, device=device
        )
        self.tensor = self._buffer[1:-1, _MARGIN:-_MARGIN].view(*shape)
        self.reset()

    def reset(self) -> None:
        self._buffer.fill_(_UNWRITTEN)

    def compare(self, expected: torch.Tensor) -> float:
        """Returns the error. Rows past the end of `expected` must be untouched."""
        buffer = self._buffer.cpu().double()
        inside = buffer[1 : 1 + len(expected), _MARGIN:-_MARGIN]
        actual = inside.reshape(expected.shape).clone()
        inside.fill_(_UNWRITTEN)
        if strays := int((buffer != _UNWRITTEN).sum()):
            raise Mismatch(f"wrote {strays} values outside the output")
        return compare(actual, expected, TOLERANCES[self.tensor.dtype])


def compare(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> float:
    """The largest relative error of a vector along the last axis."""
    if count := int((actual.isnan() & ~expected.isnan()).sum()):
        raise Mismatch(f"{count} of {actual.numel()} values are NaN")
    if count := int((expected.isnan() & ~actual.isnan()).sum()):
        raise Mismatch(f"hid a NaN of its input from {count} values")
    if count := int(((actual.isinf() | expected.isinf()) & (actual != expected)).sum()):
        raise Mismatch(f"{count} of {actual.numel()} values differ by infinity")
    actual, expected = actual.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)
    # Below this, float16 outputs are subnormal and lose relative precision.
    size = expected.norm(dim=-1).clamp(min=1e-3)
    error = float(((actual - expected).norm(dim=-1) / size).max())
    if error > tolerance:
        raise Mismatch(f"relative error {error:.2g} is above {tolerance:.2g}")
    return error
