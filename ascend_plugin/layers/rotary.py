"""Rotates queries and keys in one launch, which also looks their angles up."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config

from ascend_plugin.layers import fused
from platform_plugins.engine.platforms.fused_layers import FusedRotaryEmbedding
from platform_plugins.engine.platforms.transformers_rotary import FusedRotation
from platform_plugins.kernels.fused_layers import Pair, spread_angles

# The others change their frequencies with the length of what they are given.
_FIXED_TYPES = ("default", "linear", "llama3", "yarn")


class PairedRotaryEmbedding(FusedRotaryEmbedding):
    def rotate(
        self,
        positions: torch.Tensor,
        query: torch.Tensor,
        key: torch.Tensor | None,
        table: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if key is None or not fused.rotates_pairs(table):
            return super().rotate(positions, query, key, table)
        interleaved = not self.is_neox_style
        return fused.rotate_pair(
            positions, query, key, table, self.head_size, interleaved
        )


class PairedRotation(FusedRotation):
    """The same for Transformers' models, which compute their angles at each step."""

    _latest: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None
    """The cosines that were last looked up, with their positions and their table."""

    def adopt(self, layer: Any) -> None:
        if getattr(layer, "rope_type", None) in _FIXED_TYPES:
            num_positions = get_current_vllm_config().model_config.max_model_len
            layer.forward = _Angles(self, layer.forward, num_positions)

    def rotate(
        self, q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> Pair:
        if self._latest is None or self._latest[0] is not cos:
            return super().rotate(q, k, cos, sin)
        _, positions, table = self._latest
        q, k = q[0].transpose(0, 1), k[0].transpose(0, 1)
        q, k = fused.rotate_pair(positions, q, k, table, q.shape[-1])
        return q.transpose(0, 1)[None], k.transpose(0, 1)[None]


class _Angles:
    """Stands in for a rotary layer, with a table of what it gives."""

    def __init__(
        self, rotation: PairedRotation, stock: Callable[..., Pair], num_positions: int
    ) -> None:
        self._rotation, self._stock = rotation, stock
        self._num_positions = num_positions
        self._tables: dict[torch.dtype, torch.Tensor | None] = {}

    def __call__(
        self, x: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Pair:
        is_plain = position_ids.shape[:-1] == (1,) and not (args or kwargs)
        if is_plain and x.dtype not in self._tables:
            self._tables[x.dtype] = self._tabulate(x)
        if not is_plain or (table := self._tables[x.dtype]) is None:
            return self._stock(x, position_ids, *args, **kwargs)
        positions = position_ids[0]
        cos, sin = spread_angles(table.index_select(0, positions), interleaved=False)
        cos, sin = cos[None], sin[None]
        self._rotation._latest = cos, positions, table
        return cos, sin

    def _tabulate(self, x: torch.Tensor) -> torch.Tensor | None:
        """As vLLM's own layers hold it, if both halves of a head turn alike."""
        positions = torch.arange(self._num_positions, device=x.device)
        cos, sin = self._stock(x, positions[None])
        if cos.shape[:-1] != (1, self._num_positions):
            return None
        halves = [angles[0].chunk(2, dim=-1) for angles in (cos, sin)]
        table = torch.cat([first for first, _ in halves], dim=-1)
        are_alike = all(torch.equal(*pair) for pair in halves)
        return table if are_alike and fused.rotates_pairs(table) else None
