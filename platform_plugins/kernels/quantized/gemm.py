"""What a device implements to serve packed weights: one subclass of QuantizedGemm."""

from abc import ABC, abstractmethod

import torch

from platform_plugins.kernels.quantized.weight import PackedWeight


class QuantizedGemm(torch.nn.Module, ABC):
    """One packed weight, ready to multiply. Sums are fp32, and are narrowed once.

    Constructors take a weight that is already on the device and has no `input_order`:
    the caller reorders the input. They may repack it, but keep only one copy, in
    non-persistent buffers. Methods trace under torch.compile, and on an accelerator
    they never read from the device, so that a graph can capture them.
    """

    repeats_exactly = True
    """False where a vendor documents that its sums come in no fixed order."""

    def __init__(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        """`dtype` is that of the activations."""
        super().__init__()
        self.dtype = dtype
        self.out_features = weight.out_features
        self.in_features = weight.in_features

    @classmethod
    @abstractmethod
    def objection(cls, weight: PackedWeight, dtype: torch.dtype) -> str | None:
        """Why it cannot serve this weight here ("does not read IQ2_S"), or None."""

    @classmethod
    def as_held(cls, weight: PackedWeight, dtype: torch.dtype) -> PackedWeight:
        """What it multiplies by, on the host, if it rounds a host's weight at load."""
        return weight

    @abstractmethod
    def forward(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """[num_tokens, in_features] to [num_tokens, out_features], in `out_dtype`
        (float32, or by default x's type). `num_tokens` can be 0."""

    @abstractmethod
    def forward_experts(
        self, x: torch.Tensor, expert_ids: torch.Tensor
    ) -> torch.Tensor:
        """For a weight with experts: each row of x times its own expert, in x's type.

        expert_ids: integers [num_rows], in any order. A row with -1 gives zeros.
        """

    @abstractmethod
    def lookup(self, token_ids: torch.Tensor) -> torch.Tensor:
        """[num_tokens] to [num_tokens, in_features]: rows of the weight, in
        `self.dtype`. It lets an embedding and its tied head share one copy."""
