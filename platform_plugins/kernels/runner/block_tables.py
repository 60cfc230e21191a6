"""Block tables and slot mappings of one KV cache group."""

import torch
from torch import Tensor

from platform_plugins.kernels.runner.host import batch_only_decodes
from platform_plugins.kernels.runner.indexing import (
    arange,
    locate,
    read_leading,
    read_rows,
)

PAD_SLOT_ID = -1


def gather_block_table(
    out: Tensor,
    block_table: Tensor,
    idx_mapping: Tensor,
    num_blocks: Tensor,
    max_num_blocks: int,
    first_block: Tensor | None,
) -> None:
    """Copy the batch's rows of `block_table` to `out` and zero its other rows.

    `num_blocks` is `[max_num_reqs]`, and no entry exceeds `max_num_blocks`. Columns
    from there on are left alone. Before that, those past a request's last block or
    below its `first_block` (`[num_reqs]`) name the null block.
    """
    num_reqs = idx_mapping.shape[0]
    column = arange(max_num_blocks, out)
    live = column < num_blocks[idx_mapping].unsqueeze(1)
    if first_block is not None:
        live &= column >= first_block.unsqueeze(1)
    blocks = read_leading(block_table, idx_mapping, max_num_blocks)
    torch.mul(blocks, live, out=out[:num_reqs, :max_num_blocks])
    if out.shape[0] > num_reqs:
        out[num_reqs:] = 0


def token_requests(
    idx_mapping: Tensor, query_start_loc: Tensor, num_tokens: int
) -> Tensor:
    """`[num_tokens]`: each token's request state, or -1 for padding."""
    num_reqs = idx_mapping.shape[0]
    if num_tokens == num_reqs:
        return idx_mapping
    row, _ = locate(query_start_loc[: num_reqs + 1], num_tokens)
    is_padding = arange(num_tokens, row) >= query_start_loc[num_reqs]
    return torch.where(is_padding, -1, idx_mapping[row])


def compute_slot_mapping(
    block_table: Tensor, block_size: int, requests: Tensor, positions: Tensor
) -> Tensor:
    """`[num_tokens]` int64 cache slots, given `token_requests` and positions."""
    if batch_only_decodes.get():  # so no token is padding
        block = block_table[requests, positions // block_size]
        return torch.add(positions % block_size, block, alpha=block_size)
    block = read_rows(block_table, requests.clamp(min=0), positions // block_size)
    slots = torch.add(positions % block_size, block, alpha=block_size)
    return torch.where(requests < 0, PAD_SLOT_ID, slots)
