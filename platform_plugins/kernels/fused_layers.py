"""What a device supplies to run norms, SwiGLU and rotary embeddings fused."""

from typing import Protocol

import torch

Pair = tuple[torch.Tensor, torch.Tensor]


class FusedKernels(Protocol):
    """Usually a module. Each kernel computes in fp32 and returns new tensors."""

    def objection(self, x: torch.Tensor, *others: torch.Tensor | None) -> str | None:
        """What rules out any of the kernels. `others` must have x's type."""

    def rotary_objection(
        self, num_heads: int, rotary_dim: int, amplitude: float
    ) -> str | None:
        """`amplitude` is the factor on the cosines and sines, as in YaRN."""

    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor | None, epsilon: float
    ) -> torch.Tensor:
        """Along the last axis. The weight may be float32 whatever x is."""

    def add_rms_norm(
        self,
        x: torch.Tensor,
        residual: torch.Tensor,
        weight: torch.Tensor | None,
        epsilon: float,
    ) -> Pair:
        """The norm of x + residual, and that sum."""

    def swiglu(self, x: torch.Tensor) -> torch.Tensor:
        """silu(first half) * second half, along the last axis."""

    def rotate(
        self,
        x: torch.Tensor,
        cos: torch.Tensor,
        sin: torch.Tensor,
        interleaved: bool = False,
    ) -> torch.Tensor:
        """x: [num_tokens, num_heads, head_size]. cos and sin: [num_tokens, rotary_dim].
        Channels past `rotary_dim` pass through."""


def spread_angles(cos_sin: torch.Tensor, interleaved: bool) -> Pair:
    """Rows of vLLM's table, [num_tokens, rotary_dim] with the cosines first, to a
    cosine and a sine for each channel."""
    halves = cos_sin.unflatten(1, (2, -1)).transpose(0, 1)
    both = torch.stack((halves, halves), dim=3 if interleaved else 2).flatten(2)
    return both[0], both[1]
