from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker import utils
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor

from .batches import MAX_MODEL_LEN, MAX_NUM_REQS, MAX_NUM_TOKENS
from .oracle import compare_runs, our_kernels

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
def test_staged_writes(dtype):
    def run():
        table = StagedWriteTensor((5, 1500), dtype, CPU)
        table.stage_write(3, 7, [1, 2, 3])
        table.stage_write(0, 100, np.arange(1400))
        table.stage_write(3, 10, [4])
        table.apply_write()
        table.stage_write(4, 1499, [5])
        table.apply_write()
        vector = StagedWriteTensor(5, dtype, CPU)
        vector.stage_write_elem(4, 6)
        vector.stage_write_elem(1, 7)
        vector.apply_write()
        return table.gpu, vector.gpu

    compare_runs(run)


def make_block_tables(batch, block_sizes, **options):
    widths = [MAX_MODEL_LEN // size for size in block_sizes]
    tables = BlockTables(
        block_sizes, MAX_NUM_REQS, MAX_NUM_TOKENS, widths, CPU, **options
    )
    rng = np.random.default_rng(0)
    for slot, seq_len in zip(
        batch.idx_mapping.numpy(), batch.seq_lens.numpy(), strict=True
    ):
        ids = [rng.integers(1, 999, -(-seq_len // size)) for size in block_sizes]
        tables.append_block_ids(slot, [i[:1].tolist() for i in ids], overwrite=True)
        tables.apply_staged_writes()
        tables.append_block_ids(slot, [i[1:].tolist() for i in ids], overwrite=False)
    tables.apply_staged_writes()
    return tables


@pytest.mark.parametrize(
    ("block_sizes", "reach"), [([4], None), ([4, 2, 8], [0, 5, 3])]
)
def test_gather_block_tables(batch, block_sizes, reach):
    def run():
        tables = make_block_tables(batch, block_sizes, sliding_window_reach=reach)
        full = tables.gather_block_tables(
            batch.idx_mapping, 8, num_computed_tokens=batch.num_computed
        )
        full = [table.clone() for table in full]
        # A smaller batch has to clear the rows that the larger one left.
        tables.gather_block_tables(batch.idx_mapping[:2], 3)
        return full, tables.input_block_tables

    compare_runs(run)


@pytest.mark.parametrize("num_padding", [0, 3])
def test_slot_mappings(batch, num_padding):
    positions = torch.nn.functional.pad(batch.positions, (0, num_padding), value=999)
    idx_mapping = batch.idx_mapping.clone()
    idx_mapping[3] = -1

    def run():
        tables = make_block_tables(
            batch, [4, 2, 8], slot_mapping_enabled=[True, False, True]
        )
        tables.slot_mappings.fill_(5)
        slots = tables.compute_slot_mappings(
            idx_mapping, batch.query_start_loc, positions, len(positions)
        )
        return slots, tables.slot_mappings

    compare_runs(run)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
@pytest.mark.parametrize("kernel_blocks_per_block", [1, 2])
@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC"])
def test_zero_blocks(layout, kernel_blocks_per_block, dtype):
    num_blocks = 5
    sizes = {"L": 2, "B": num_blocks * kernel_blocks_per_block, "H": 2, "N": 4, "C": 8}
    spec = AttentionSpec(
        block_size=4 * kernel_blocks_per_block, num_kv_heads=2, head_size=4, dtype=dtype
    )

    def run():
        memory = torch.full([sizes[dim] for dim in layout], torch.nan).to(dtype)
        first, second = memory.permute([layout.index(dim) for dim in "LBHNC"])
        caches = {"first": first, "second": second, "shares-first": first}
        layers = {name: SimpleNamespace(kv_cache=kv) for name, kv in caches.items()}
        group = utils.AttentionGroup(None, list(layers), spec, 0)
        zeroer = utils.KVBlockZeroer(CPU, [group], [4], layers, num_blocks)
        zeroer.zero_block_ids([])
        zeroer.zero_block_ids([4, 1])
        return memory.float()

    memory = compare_runs(run)
    assert (memory == 0).sum() == memory.numel() * 2 // num_blocks


def test_block_copies_need_no_replacement():
    cache = torch.randn(4, 2, 4, 8)
    expected = cache[[0, 1, 2, 1]]
    with our_kernels(as_device=True):
        utils.copy_kv_cache_blocks_inplace([cache], 4, [(1, 3)])
    assert torch.equal(cache, expected)
