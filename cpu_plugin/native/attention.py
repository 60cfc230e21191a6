"""Plans a step for attention.c, once for all the layers of a kind.

The cache is as in `kernels.torch_attention`. C trusts its arguments, so they are
checked here.
"""

from array import array
from dataclasses import replace

import torch

from cpu_plugin.native import library
from cpu_plugin.native.compiler import TYPES
from platform_plugins.kernels.attention_step import AttentionStep

MAX_HEAD_SIZE = 512
HEAD_SIZE_MULTIPLE = 16
_NO_WINDOW = 1 << 30


def takes_head_size(head_size: int) -> bool:
    return head_size <= MAX_HEAD_SIZE and head_size % HEAD_SIZE_MULTIPLE == 0


class Plan:
    """For every cache with this one's shape, strides and type."""

    def __init__(
        self,
        step: AttentionStep,
        kv_cache: torch.Tensor,
        num_heads: int,
        sliding_window: int | None,
        is_causal: bool = True,
    ) -> None:
        _, num_kv_heads, block_size, entry_size = kv_cache.shape
        self._library, self._dtype = library.load(), kv_cache.dtype
        self._head_size, self._num_tokens = entry_size // 2, step.num_actual_tokens
        self._num_heads, self._num_kv_heads = num_heads, num_kv_heads
        self._table = step.block_table.int().contiguous()
        self._slots = step.slot_mapping.long().contiguous()
        self._check(step, kv_cache)
        group = num_heads // num_kv_heads
        self._spans = _spans(step, group, self._library.tile_rows, is_causal)
        fields = {  # as Plan in attention.c
            "spans": self._spans.data_ptr(),
            "block_table": self._table.data_ptr(),
            "slots": self._slots.data_ptr(),
            "num_spans": len(self._spans),
            "num_slots": len(self._slots),
            "table_stride": self._table.shape[1],
            "group": group,
            "num_kv_heads": num_kv_heads,
            "head_size": self._head_size,
            "window": min(sliding_window or _NO_WINDOW, _NO_WINDOW),
            "block_size": block_size,
            "block_stride": kv_cache.stride(0),
            "head_stride": kv_cache.stride(1),
            "slot_stride": kv_cache.stride(2),
            "type": TYPES[kv_cache.dtype],
            "is_causal": is_causal,
        }
        self._fields = array("q", fields.values())
        self._address = self._fields.buffer_info()[0]

    def follow(self, later: "Plan") -> None:
        """Calls that were recorded with this plan now serve a later step."""
        if later._num_tokens > self._num_tokens:
            raise ValueError("the step has more tokens than its recording")
        self._fields[:] = later._fields
        self._followed = later._spans, later._table, later._slots

    def write_cache(
        self, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor
    ) -> None:
        """key, value: [num_tokens, num_kv_heads, head_size]"""
        key = self._packed(key, self._num_kv_heads)
        value = self._packed(value, self._num_kv_heads)
        self._library.write_cache(
            self._address,
            key.data_ptr(),
            key.stride(0),
            value.data_ptr(),
            value.stride(0),
            kv_cache.data_ptr(),
        )

    def attend(
        self,
        query: torch.Tensor,
        kv_cache: torch.Tensor,
        output: torch.Tensor,
        scale: float,
    ) -> None:
        """query, output: [num_tokens, num_heads, head_size]"""
        query = self._packed(query, self._num_heads)
        result = self._packed(output, self._num_heads)
        self._library.attend(
            self._address,
            query.data_ptr(),
            query.stride(0),
            result.data_ptr(),
            result.stride(0),
            kv_cache.data_ptr(),
            scale,
            torch.get_num_threads(),
        )
        if result is not output:
            output.copy_(result)

    def _packed(self, x: torch.Tensor, num_heads: int) -> torch.Tensor:
        """In the cache's type, with each token's heads end to end."""
        num_tokens, *heads = x.shape
        if num_tokens < self._num_tokens or heads != [num_heads, self._head_size]:
            expected = (self._num_tokens, num_heads, self._head_size)
            raise ValueError(f"attention got {tuple(x.shape)} in place of {expected}")
        if x.dtype == self._dtype and x.stride()[1:] == (self._head_size, 1):
            return x
        return x.to(self._dtype).contiguous()

    def _check(self, step: AttentionStep, kv_cache: torch.Tensor) -> None:
        num_blocks, _, block_size, _ = kv_cache.shape
        if kv_cache.stride(3) != 1 or not takes_head_size(self._head_size):
            raise ValueError(f"cannot read a KV cache of {tuple(kv_cache.shape)}")
        needed = (len(step.seq_lens), -(-max(step.seq_lens, default=0) // block_size))
        blocks = self._table[: needed[0], : needed[1]].numpy()
        if blocks.shape != needed or len(self._slots) > self._num_tokens:
            raise ValueError("the block table or the slots do not fit the batch")
        if (
            blocks.min(initial=0) < 0
            or blocks.max(initial=0) >= num_blocks
            or self._slots.numpy().max(initial=0) >= num_blocks * block_size
        ):
            raise IndexError("a block or a slot is outside the KV cache")


def attend_to_whole_requests(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    step: AttentionStep,
    output: torch.Tensor,
    scale: float,
) -> None:
    """An encoder's attention. Its keys and values are a cache with blocks of one."""
    cache = torch.cat((key, value), dim=-1)[:, :, None]

    def plan() -> Plan:
        starts = torch.tensor(step.query_start_loc)
        lengths = starts.diff().tolist()
        table = starts[:-1, None] + torch.arange(max(lengths))
        table.clamp_(max=len(cache) - 1)
        paged = replace(
            step, seq_lens=lengths, block_table=table, slot_mapping=starts[:0]
        )
        return Plan(paged, cache, query.shape[1], None, is_causal=False)

    kind = attend_to_whole_requests, query.shape, cache.shape, cache.dtype
    step.planned(kind, plan).attend(query, cache, output, scale)


def _spans(
    step: AttentionStep, group: int, tile_rows: int, is_causal: bool
) -> torch.Tensor:
    """Each row is a Span of attention.c."""
    spans = []
    for request, seq_len in enumerate(step.seq_lens):
        start, end = step.query_start_loc[request : request + 2]
        num_rows = (end - start) * group
        spans += [
            (
                request,
                start,
                seq_len - (end - start if is_causal else 1),
                row,
                min(tile_rows, num_rows - row),
            )
            for row in range(0, num_rows, tile_rows)
        ]
    # The longest go first, so that the threads finish together.
    spans.sort(key=lambda span: -(span[2] + span[3] // group) * span[4])
    return torch.tensor(spans, dtype=torch.int64)
