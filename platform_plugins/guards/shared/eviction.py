"""Changes which blocks the KV cache keeps, zeroes and hands out next."""

from collections.abc import Collection, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request


def cached_ids(manager: KVCacheManager, hashes: Iterable[Any]) -> set[int]:
    """Of the blocks that a hit on these hashes would take."""
    return {
        cached[0].block_id
        for block_hash in hashes
        for group_id in range(manager.num_kv_cache_groups)
        if (cached := manager.block_pool.get_cached_block(block_hash, [group_id]))
    }


def evict_cached(
    manager: KVCacheManager, hashes: Collection[Any], spare: Iterable[int] = ()
) -> set[int]:
    evicted: set[int] = set()
    while found := cached_ids(manager, hashes).difference(spare):  # duplicates too
        manager.block_pool.evict_blocks(found)
        evicted |= found
    return evicted


class Scrubber:
    """Zeroing a block that another request holds would give it wrong text and no flag.
    If that block is bad, its other holders flag too, and the last one has it zeroed."""

    def __init__(self, manager: KVCacheManager) -> None:
        self._manager = manager
        self._dirty: set[int] = set()
        self._followed: WeakKeyDictionary[Request, set[int]] = WeakKeyDictionary()

    @staticmethod
    def of(scheduler: Scheduler) -> "Scrubber":
        """The one that all of this scheduler's guards use."""
        if not hasattr(scheduler, "block_scrubber"):
            scheduler.block_scrubber = Scrubber(scheduler.kv_cache_manager)
        return scheduler.block_scrubber

    def evict(self, request: Request) -> int:
        """Returns how many blocks."""
        pool = self._manager.block_pool
        held = self._held(request)
        pool.evict_blocks(held)

        # Blocks that it gave up, to preemption or a sliding window, are still cached.
        evicted = held | evict_cached(self._manager, request.block_hashes)

        self._dirty |= {i for i in evicted if pool.blocks[i].ref_cnt == int(i in held)}
        # Block tables are padded with this one, which some kernels read.
        self._dirty.add(pool.null_block.block_id)
        return len(evicted)

    def cached_blocks(self) -> list[object]:
        return [block.block_hash for block in self._manager.block_pool.blocks]

    def evict_since(self, cached_blocks: list[object]) -> None:
        pairs = zip(cached_blocks, self.cached_blocks(), strict=False)
        newer = {i for i, (then, now) in enumerate(pairs) if now is not then}
        self._manager.block_pool.evict_blocks(newer)

    def follow(self, request: Request) -> None:
        """Also zeroes every block that the request is given from now on, since a kernel
        may read its unused slots. The request must take none from the prefix cache."""
        self._followed[request] = set()

    def take(self) -> set[int]:
        """The blocks to zero before the step that has just been scheduled."""
        if not (self._dirty or self._followed):
            return set()
        for request, zeroed in list(self._followed.items()):
            if request.is_finished() or request.prefix_cache_hit_limit != 0:
                del self._followed[request]
                continue
            held = self._followed[request] = self._held(request)
            self._dirty |= held - zeroed
        dirty, self._dirty = self._dirty, set()
        return dirty

    def _held(self, request: Request) -> set[int]:
        groups = self._manager.get_blocks(request.request_id).blocks
        return {b.block_id for group in groups for b in group if not b.is_null}


def use_last_blocks_next(cache: KVCacheManager, count: int = 64) -> None:
    """A kernel whose offsets overflow is wrong only at the far end of a large cache."""
    pool = cache.block_pool
    free = [b for b in pool.blocks[-count:] if not (b.ref_cnt or b.is_null)]
    for block in free:
        pool.free_block_queue.remove(block)
    pool.free_block_queue.prepend_n(free[::-1])
