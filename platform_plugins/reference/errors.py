"""How far a served result is from the right one, beside what rounding explains."""

from dataclasses import dataclass

import torch

from platform_plugins.checks.layers import Comparison

# The tolerance, in units of the measured rounding: of the median token and the worst.
_TIMES_TYPICAL, _TIMES_WORST = 4, 8
_LEAST_TOLERANCE = 0.002
# vLLM may keep a result in another order or scale, which is never so near as this.
_SAME_QUANTITY = 0.1


@dataclass(frozen=True)
class Measured:
    comparison: Comparison
    is_same_quantity: bool
    wrong_tokens: torch.Tensor

    @property
    def differs(self) -> bool:
        return self.comparison.differs


def measure(
    part: str,
    kernel: str | None,
    served: torch.Tensor,
    exact: torch.Tensor,
    jittered: torch.Tensor,
    is_routed: bool = False,
) -> Measured:
    """If `is_routed`, rounding can send one elsewhere, so none counts alone."""
    errors, noise = token_errors(served, exact), token_errors(jittered, exact)
    typical_noise = noise.quantile(0.9) if is_routed else noise.median()
    typical = errors.median().item(), _tolerance(_TIMES_TYPICAL, typical_noise)
    worst = errors.max().item(), _tolerance(_TIMES_WORST, noise.max())
    error, tolerance = typical
    if not is_routed and error <= tolerance:
        error, tolerance = max(typical, worst, key=lambda pair: pair[0] / pair[1])
    comparison = Comparison(part, kernel, error, tolerance)
    return Measured(comparison, typical[0] < _SAME_QUANTITY, errors > worst[1])


def token_errors(found: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """A token whose right result is nearly zero is measured by the median one."""
    sizes = exact.norm(dim=1)
    sizes = sizes.clamp(min=max(sizes.median().item(), torch.finfo(sizes.dtype).tiny))
    errors = (found - exact).norm(dim=1) / sizes
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def _tolerance(times: int, noise: torch.Tensor) -> float:
    return max(times * noise.item(), _LEAST_TOLERANCE)
