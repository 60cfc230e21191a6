"""Writes to the KV cache, and reads of it."""

import torch

from tests.support.cards.kernels import stands_in_for


def _written(key, value, slot_mapping, block_size):
    (rows,) = (slot_mapping >= 0).nonzero(as_tuple=True)
    slots = slot_mapping[rows]
    return key[rows], value[rows], slots // block_size, slots % block_size


def _in_e4m3(x, scale):
    """As `__nv_cvt_float_to_fp8` with `__NV_SATFINITE`."""
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


@stands_in_for("_C_cache_ops::reshape_and_cache_flash")
def reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, **rest):
    """The caches are [num_blocks, block_size, num_kv_heads, head_size]."""
    key, value, block, slot = _written(key, value, slot_mapping, key_cache.shape[1])
    if rest["kv_cache_dtype"] in ("fp8", "fp8_e4m3"):
        key = _in_e4m3(key, rest["k_scale"]).view(key_cache.dtype)
        value = _in_e4m3(value, rest["v_scale"]).view(value_cache.dtype)
    key_cache[block, slot], value_cache[block, slot] = key, value


@stands_in_for("_C_cache_ops::reshape_and_cache")
def reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, **options):
    """Keys: [num_blocks, num_kv_heads, head_size / x, block_size, x]. Values:
    [num_blocks, num_kv_heads, head_size, block_size]."""
    assert not options.get("interleaved_v")
    key, value, block, slot = _written(key, value, slot_mapping, key_cache.shape[3])
    key_cache[block, :, :, slot] = key.unflatten(-1, (-1, key_cache.shape[-1]))
    value_cache[block, :, :, slot] = value


@stands_in_for("_C_cache_ops::concat_and_cache_mla")
def concat_and_cache_mla(kv_c, k_pe, kv_cache, slot_mapping, **_):
    """The cache is [num_blocks, block_size, kv_lora_rank + pe_dim]."""
    kv_c, k_pe, block, slot = _written(kv_c, k_pe, slot_mapping, kv_cache.shape[1])
    kv_cache[block, slot] = torch.cat([kv_c, k_pe], dim=-1)


@stands_in_for("_C_cache_ops::gather_and_maybe_dequant_cache")
def gather(src_cache, dst, block_table, cu_seq_lens, token_to_seq, num_tokens, **rest):
    assert rest["kv_cache_dtype"] == "auto"
    request, size = token_to_seq[:num_tokens].long(), src_cache.shape[1]
    place = torch.arange(num_tokens) - cu_seq_lens[request]
    if rest["seq_starts"] is not None:
        place += rest["seq_starts"][request]
    dst[:num_tokens] = src_cache[block_table[request, place // size], place % size]
