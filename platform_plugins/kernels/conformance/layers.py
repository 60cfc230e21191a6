"""Holds a device's `FusedKernels` to float64 references."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

from platform_plugins.kernels.conformance.compare import TOLERANCES, compare
from platform_plugins.kernels.conformance.runner import Check, Mismatch, Verified
from platform_plugins.kernels.fused_layers import FusedKernels, spread_angles


class Bench:
    """Draws inputs on the host, and compares what the device makes of them."""

    def __init__(
        self, kernels: FusedKernels, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.kernels, self.dtype, self.device = kernels, dtype, device
        self._random = torch.Generator().manual_seed(0)

    def draw(self, *shape: int, size: float = 1.0) -> torch.Tensor:
        """Uniform within `size`, and exact in the type under test."""
        values = torch.rand(shape, generator=self._random, dtype=torch.float64)
        return ((2 * values - 1) * size).to(self.dtype).double()

    def send(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.dtype).to(self.device)

    def verify(
        self, launch: Callable[[], torch.Tensor | tuple], *expected: torch.Tensor
    ) -> Verified:
        outputs, errors = launch(), []
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        for output, answer in zip(outputs, expected, strict=True):
            if (output.shape, output.dtype) != (answer.shape, self.dtype):
                raise Mismatch(f"returned {output.dtype} of shape {list(output.shape)}")
            tolerance = TOLERANCES[self.dtype]
            errors.append(compare(output.cpu().double(), answer, tolerance))
        return Verified(max(errors), launch)


def _norm(
    bench: Bench,
    *,
    residual: bool,
    shape: tuple[int, ...] = (5, 4096),
    size: float = 1.0,
    gemma: bool = False,
    nan: bool = False,
) -> Verified:
    epsilon = 1e-5  # not the operators' default
    x, other = bench.draw(*shape, size=size), bench.draw(*shape, size=size)
    if nan:
        x[1, -1] = torch.nan
    weight = bench.draw(shape[-1]) + gemma
    gamma = weight.float().to(bench.device) if gemma else bench.send(weight)
    total = x + other if residual else x
    normed = total * (total.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight
    if residual:
        inputs = (bench.send(x), bench.send(other), gamma, epsilon)
        return bench.verify(partial(bench.kernels.add_rms_norm, *inputs), normed, total)
    return bench.verify(
        partial(bench.kernels.rms_norm, bench.send(x), gamma, epsilon), normed
    )


def _overflow_shows(bench: Bench) -> Verified:
    """The sentinel sees an overflow only if it stays non-finite."""
    x = bench.draw(2, 256)
    x[0, 7] = torch.finfo(bench.dtype).max
    launch = partial(
        bench.kernels.add_rms_norm, bench.send(x), bench.send(x), None, 1e-6
    )
    total = launch()[1]
    normed = bench.kernels.rms_norm(total, None, 1e-6)
    if total.cpu()[0].isfinite().all() or normed.cpu()[0].isfinite().all():
        raise Mismatch("an overflowed residual came out finite")
    return Verified(0.0, launch)


def _swiglu(
    bench: Bench, *, width: int = 1408, size: float = 4.0, nan: bool = False
) -> Verified:
    gate, up = bench.draw(5, width, size=size), bench.draw(5, width)
    if nan:
        gate[1, -1] = up[2, 0] = torch.nan
    launch = partial(bench.kernels.swiglu, bench.send(torch.cat((gate, up), dim=1)))
    return bench.verify(launch, gate * gate.sigmoid() * up)


def rotary(
    bench: Bench,
    *,
    shape: tuple[int, int, int] = (5, 8, 128),
    rotary_dim: int | None = None,
    interleaved: bool = False,
    nan: bool = False,
    rotate: Callable[..., torch.Tensor] | None = None,
) -> Verified:
    """`rotate` takes x, a table with a row for each token, and `interleaved`."""
    x, half = bench.draw(*shape), (rotary_dim or shape[2]) // 2
    if nan:
        x[1, 0, 3] = torch.nan
    angles = bench.draw(shape[0], half, size=3)
    table = torch.cat((angles.cos(), angles.sin()), dim=1).to(bench.dtype).double()
    first = torch.arange(half) * (2 if interleaved else 1)
    second = first + (1 if interleaved else half)
    turns = torch.complex(table[:, None, :half], table[:, None, half:])
    turned = torch.complex(x[..., first], x[..., second]) * turns
    expected = x.clone()
    expected[..., first], expected[..., second] = turned.real, turned.imag
    rotate = rotate or partial(_rotate_by_table, bench.kernels)
    launch = partial(rotate, bench.send(x), bench.send(table), interleaved)
    return bench.verify(launch, expected)


def _rotate_by_table(
    kernels: FusedKernels, x: torch.Tensor, table: torch.Tensor, interleaved: bool
) -> torch.Tensor:
    return kernels.rotate(x, *spread_angles(table, interleaved), interleaved)


_NORMS: dict[str, dict] = {
    "": {},
    " of heads": {"shape": (3, 5, 72)},
    " near 65504": {"size": 30_000.0},
    " near epsilon": {"size": 3e-3},
    ", Gemma": {"gemma": True},
    ", NaN": {"nan": True},
}
CASES: dict[str, Callable[[Bench], Verified]] = {
    **{f"norm{k}": partial(_norm, residual=False, **v) for k, v in _NORMS.items()},
    **{f"add norm{k}": partial(_norm, residual=True, **v) for k, v in _NORMS.items()},
    "add norm, overflow shows": _overflow_shows,
    "swiglu": _swiglu,
    "swiglu, ragged": partial(_swiglu, width=37),
    "swiglu near 65504": partial(_swiglu, size=60_000.0),
    "swiglu, NaN": partial(_swiglu, nan=True),
    "rotary": rotary,
    "rotary, one token": partial(rotary, shape=(1, 2, 64)),
    "rotary, long": partial(rotary, shape=(4100, 1, 64)),
    "rotary, partial": partial(rotary, shape=(5, 3, 80), rotary_dim=20),
    "rotary, widest": partial(rotary, shape=(2, 2, 894)),
    "rotary, interleaved": partial(rotary, interleaved=True),
    "rotary, interleaved long": partial(rotary, shape=(1100, 2, 64), interleaved=True),
    "rotary, NaN": partial(rotary, nan=True),
}


def checks(
    name: str,
    kernels: FusedKernels,
    device: torch.device,
    cases: Mapping[str, Callable[[Bench], Verified]] = CASES,
) -> list[Check]:
    def run(case: str, dtype: torch.dtype) -> Verified:
        return cases[case](Bench(kernels, dtype, device))

    return [
        Check("layers", name, case, dtype, device, partial(run, case, dtype))
        for case in cases
        for dtype in TOLERANCES
    ]
