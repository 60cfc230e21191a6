"""Takes a faulty request's blocks out of the prefix cache."""

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request


def evict_request_blocks(
    manager: KVCacheManager, request: Request
) -> tuple[set[int], set[int]]:
    """Returns the ids of the evicted blocks, and of those that are safe to zero.

    Zeroing a block that another request holds would give it wrong text and no flag.
    If that block is bad, its other holders flag too, and the last one has it zeroed.
    """
    pool = manager.block_pool
    groups = manager.get_blocks(request.request_id).blocks
    held = {block.block_id for group in groups for block in group if not block.is_null}
    pool.evict_blocks(held)

    # Blocks that it gave up, to preemption or a sliding window, are still cached.
    evicted = set(held)
    for block_hash in request.block_hashes:
        for group_id in range(len(groups)):
            while cached := pool.get_cached_block(block_hash, [group_id]):
                evicted.add(cached[0].block_id)
                pool.evict_blocks({cached[0].block_id})

    return evicted, {i for i in evicted if pool.blocks[i].ref_cnt == int(i in held)}
