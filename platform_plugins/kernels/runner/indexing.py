"""Ragged and masked indexing whose shapes do not depend on tensor values.

It avoids what Ascend runs on its slow scalar cores: shifts, `searchsorted`, scatters of
bool, and indices that differ in shape.
"""

from functools import cache

import torch
from torch import Tensor

from platform_plugins.kernels.runner.host import on_host


def arange(size: int, like: Tensor) -> Tensor:
    """Shared, so it must not be written to."""
    return _counting(int(size).bit_length(), like.device)[:size]


@cache
def _counting(num_bits: int, device: torch.device) -> Tensor:
    return torch.arange(1 << num_bits, device=device)


def locate(cu_lens: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The row, and the offset in it, of the first `size` elements of a ragged batch.

    `cu_lens` is `[num_rows + 1]` and starts at 0. Both results are `[size]` int64.
    Elements past the end of the batch continue its last row.
    """
    cu_lens = cu_lens.long()
    index = arange(size, cu_lens)
    row = count_reached(cu_lens[1:-1], index)
    return row, index - cu_lens[row]


def count_reached(bounds: Tensor, values: Tensor) -> Tensor:
    """For each value, how many of its row's ascending `bounds` are at most that."""
    if on_host(values):
        return torch.searchsorted(bounds, values, right=True)
    return (bounds.unsqueeze(-2) <= values.unsqueeze(-1)).sum(-1)


def read_leading(table: Tensor, rows: Tensor, width: int) -> Tensor:
    """`table[rows, :width]`, for which a device would copy the slice of every row."""
    return table[rows, :width] if on_host(table) else table[rows][:, :width]


def read_rows(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`table[rows, columns]`, reading the nearest column for one out of range."""
    return table[_alike(rows, columns.clamp(0, table.shape[1] - 1))]


def _alike(*index: Tensor) -> tuple[Tensor, ...]:
    return index if on_host(index[0]) else tuple(torch.broadcast_tensors(*index))


def masked_put(
    target: Tensor, index: tuple[Tensor, ...], values: Tensor, mask: Tensor
) -> None:
    """Set `target[index] = values` where `mask`, in an integer tensor.

    Masked-out indices must be in range, but may repeat any other: adding the
    difference keeps them from racing with a real write.
    """
    index = _alike(*index)
    change = (values - target[index]) * mask
    target.index_put_(index, change.to(target.dtype), accumulate=True)


def token_mask(token_ids: Tensor, valid: Tensor, vocab_size: int) -> Tensor:
    """`[n, vocab_size]` bool, set at the `valid` ones of `[n, k]` `token_ids`."""
    valid = valid & (token_ids >= 0) & (token_ids < vocab_size)
    mask = valid.new_zeros(token_ids.shape[0], vocab_size + 1, dtype=torch.int8)
    mask.scatter_(1, torch.where(valid, token_ids, vocab_size).long(), 1)
    return mask.view(torch.bool)[:, :vocab_size]


@cache
def _bit_masks(dtype: torch.dtype, device: torch.device) -> Tensor:
    masks = 1 << torch.arange(dtype.itemsize * 8, device="cpu")
    return masks.to(dtype).to(device)


def unpack_bits(words: Tensor, num_bits: int) -> Tensor:
    """`[n, num_bits]` bool from `[n, num_words]` int32, lowest bit first."""
    bits = words.unsqueeze(2) & _bit_masks(torch.int32, words.device)
    return bits.flatten(1)[:, :num_bits].bool()


def pack_bits(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """`[n, num_words]` of `dtype` from `[n, num_bits]` bool, lowest bit first."""
    width = dtype.itemsize * 8
    padded = torch.nn.functional.pad(bits.to(dtype), (0, -bits.shape[1] % width))
    masked = padded.unflatten(1, (-1, width)) * _bit_masks(dtype, bits.device)
    return masked.sum(2, dtype=dtype)


def read_history(
    positions: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
) -> Tensor:
    """The tokens at `[num_logits, k]` `positions` of each row's sequence.

    A row's sequence is its request's committed tokens, then the drafts before that
    row. `input_ids` is `[num_logits]`: per request, the last committed token and then
    the drafts. Positions outside the sequence give -1.
    """
    req = expanded_idx_mapping.unsqueeze(1)
    local_pos = expanded_local_pos.unsqueeze(1)
    draft = positions - total_len[req]
    num_logits = input_ids.shape[0]
    draft_row = arange(num_logits, req).unsqueeze(1) - local_pos + 1 + draft
    tokens = torch.where(
        draft < 0,
        read_rows(all_token_ids, req, positions),
        input_ids[draft_row.clamp(0, num_logits - 1)],
    )
    return torch.where((positions < 0) | (draft >= local_pos), -1, tokens)
