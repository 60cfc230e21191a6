"""Writes to the KV cache."""

from tests.support.cards.kernels import stands_in_for


def _written(key, value, slot_mapping, block_size):
    (rows,) = (slot_mapping >= 0).nonzero(as_tuple=True)
    slots = slot_mapping[rows]
    return key[rows], value[rows], slots // block_size, slots % block_size


@stands_in_for("_C_cache_ops::reshape_and_cache_flash")
def reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, **_):
    """The caches are [num_blocks, block_size, num_kv_heads, head_size]."""
    key, value, block, slot = _written(key, value, slot_mapping, key_cache.shape[1])
    key_cache[block, slot], value_cache[block, slot] = key, value


@stands_in_for("_C_cache_ops::reshape_and_cache")
def reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, **options):
    """Keys: [num_blocks, num_kv_heads, head_size / x, block_size, x]. Values:
    [num_blocks, num_kv_heads, head_size, block_size]."""
    assert not options.get("interleaved_v")
    key, value, block, slot = _written(key, value, slot_mapping, key_cache.shape[3])
    key_cache[block, :, :, slot] = key.unflatten(-1, (-1, key_cache.shape[-1]))
    value_cache[block, :, :, slot] = value
