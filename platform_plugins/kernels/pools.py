"""Reads and writes a few blocks of a cache or a pool of states, and touches no other.

vLLM pads and interleaves its pools. On Ascend, indexing such a view copies all of it,
and so does `index_fill_`. Seen as contiguous runs of memory, it is indexed in place.
"""

import math

import torch
from torch import Tensor


def read_blocks(pool: Tensor, ids: Tensor) -> Tensor:
    """`pool[ids]`, where each block is contiguous."""
    runs, index = _as_runs(pool, ids)
    return runs.index_select(0, index).view(len(ids), *pool.shape[1:])


def write_blocks(pool: Tensor, ids: Tensor, blocks: Tensor) -> None:
    runs, index = _as_runs(pool, ids)
    runs.index_copy_(0, index, blocks.to(pool.dtype).reshape(len(index), -1))


def zero_blocks(pool: Tensor, ids: Tensor) -> None:
    """For a `[num_blocks, ...]` pool in any layout."""
    inner = sorted(range(1, pool.ndim), key=pool.stride, reverse=True)
    pool = pool.permute(0, *inner)
    if not pool[0].is_contiguous():  # as with separate planes for keys and values
        for plane in pool.unbind(1):
            zero_blocks(plane, ids)
        return
    runs, index = _as_runs(pool, ids)
    if runs.element_size() == 1:  # float8 has no kernel, and bytes have a slow one
        runs = runs.view(torch.int32)
    runs.index_copy_(0, index, runs.new_zeros(len(index), runs.shape[1]))


def _as_runs(pool: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    if not pool[0].is_contiguous():
        raise ValueError(f"A pool with strides {pool.stride()} has scattered blocks.")
    size, stride = pool[0].numel(), pool.stride(0)
    run = math.gcd(size, stride)
    count = ((len(pool) - 1) * stride + size) // run
    runs = pool.as_strided((count, run), (run, 1))
    index = ids * (stride // run)
    if size > run:
        index = (
            index[:, None] + torch.arange(size // run, device=ids.device)
        ).flatten()
    return runs, index
