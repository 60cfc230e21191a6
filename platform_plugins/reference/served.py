"""What the served model computed for one request. Each tensor has a row per token."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch


@dataclass
class RankCall:
    """One part's turn on one rank, as it would be with no headroom."""

    name: str
    kind: Literal["norm", "linear", "attention", "experts"]
    kernel: str
    inputs: list[torch.Tensor]
    """Attention has Q, K and V. Experts may have the router's ids and weights too."""
    outputs: list[torch.Tensor] = field(default_factory=list)
    """A fused projection has one for each of its shards."""
    is_partial: bool = False
    """The ranks' outputs have yet to be summed."""


@dataclass(frozen=True)
class Call:
    """The same turn on all ranks."""

    ranks: Sequence[RankCall]

    @property
    def first(self) -> RankCall:
        return self.ranks[0]

    def input(self, index: int, width: int) -> torch.Tensor | None:
        """None if the ranks' pieces do not make up that width."""
        return _joined([rank.inputs[index] for rank in self.ranks], width)

    def output(self, index: int, width: int) -> torch.Tensor | None:
        pieces = [rank.outputs[index].float() for rank in self.ranks]
        if self.first.is_partial:
            pieces = [torch.stack(pieces).sum(dim=0)]
        return _joined(pieces, width)

    def fused_output(self, width: int) -> torch.Tensor | None:
        widths = [shard[0].numel() for shard in self.first.outputs]
        factor = 1 if sum(widths) == width else len(self.ranks)
        shards = [self.output(i, factor * own) for i, own in enumerate(widths)]
        whole = torch.cat([shard for shard in shards if shard is not None], dim=1)
        return whole if whole.shape[1] == width else None


def _joined(pieces: list[torch.Tensor], width: int) -> torch.Tensor | None:
    """Neighbouring ranks hold copies where there are fewer pieces than ranks."""
    num_pieces, rest = divmod(width, pieces[0][0].numel())
    if rest or len(pieces) % num_pieces:
        return None
    distinct = pieces[:: len(pieces) // num_pieces]
    return torch.cat([piece.flatten(1).float() for piece in distinct], dim=1)


@dataclass
class Served:
    tokens: list[int]
    num_layers: int
    layers: Iterator[list[Call]]
    """Each layer's calls, and then those that follow the last layer."""
    hidden_states: torch.Tensor
    """The model's output."""
    logits: torch.Tensor | None
    """Of the last few tokens."""
    fused: Mapping[str, Sequence[str]]
    """The checkpoint's names for the shards of fused projections."""
    embedding_kernel: str | None = None
    head_kernel: str | None = None
