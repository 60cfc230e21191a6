"""The paged cache write and the fused attention, as documented for Atlas A2.

The limits are those of op-plugin's pages for the two operators, and for TND of CANN's
pages for aclnnFusedInferAttentionScoreV3 and V4: the narrower where those two differ.
"""

from functools import cache
from itertools import pairwise

import torch

from tests.support.npu.operators import emulated, operator, require

_HALVES = (torch.float16, torch.bfloat16)
_CACHE_DTYPES = (*_HALVES, torch.float32, torch.int8, torch.uint8, torch.int32)
_MASK_DTYPES = (torch.bool, torch.int8, torch.uint8)
_MASK_SIZE = 2048
_QUERIES_AT_ONCE = 256

is_cann_9_2 = False
"""vllm-ascend's release, to which it gives gaps between blocks, and padded slots."""


@operator("npu_scatter_pa_kv_cache", queued=True)
def scatter_pa_kv_cache(
    key, value, key_cache, value_cache, slot_mapping, *, cache_mode, **compression
):
    _require_unused(compression)
    require(
        cache_mode in (None, "Norm"),
        f"cache_mode {cache_mode!r} needs caches in the NZ format, and these are ND",
    )
    _require_contiguous(key, value, slot_mapping)
    _require_contiguous_caches(key_cache, value_cache)
    require(
        key.dtype == value.dtype == key_cache.dtype == value_cache.dtype
        and key.dtype in _CACHE_DTYPES,
        "key, value and the caches must share one supported dtype",
    )
    require(slot_mapping.dtype in (torch.int32, torch.int64), "slots must be integers")
    require(
        key.dim() == value.dim() == 3
        and key.shape[:2] == value.shape[:2]
        and slot_mapping.shape == key.shape[:1],
        "key and value must be [tokens, heads, head size], with a slot for each token",
    )
    require(
        key_cache.shape[:2] == value_cache.shape[:2]
        and key_cache.shape[2:] == key.shape[1:]
        and value_cache.shape[2:] == value.shape[1:],
        "the caches must be [blocks, block size, heads, head size]",
    )
    if is_cann_9_2:
        key, value, slot_mapping = (
            x[slot_mapping != -1] for x in (key, value, slot_mapping)
        )
    slots, num_slots = slot_mapping.long(), key_cache.shape[:2].numel()
    require(
        ((slots >= 0) & (slots < num_slots)).all(),
        f"slots must be from 0 to {num_slots - 1}",
    )
    require(len(slots.unique()) == len(slots), "slots must be unique")
    place = slots // key_cache.shape[1], slots % key_cache.shape[1]
    key_cache[place], value_cache[place] = key, value


@operator("npu_fused_infer_attention_score", queued=True)
def fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    block_table,
    block_size,
    num_heads,
    num_key_value_heads,
    scale,
    pre_tokens,
    next_tokens,
    input_layout,
    sparse_mode,
    inner_precise,
    **features,
):
    _require_unused(features)
    require(input_layout in ("TND", "BSH"), f"layout {input_layout} is not emulated")
    _require_contiguous(query, atten_mask, block_table)
    _require_contiguous_caches(key, value)
    require(
        query.dtype == key.dtype == value.dtype and query.dtype in _HALVES,
        "query, key and value must all be float16 or all bfloat16",
    )
    require(query.dim() == 3, f"a {input_layout} query has three dimensions")
    require(
        atten_mask is None or atten_mask.dtype in _MASK_DTYPES,
        "the mask must be bool, int8 or uint8",
    )
    num_kv_heads = num_key_value_heads or num_heads
    require(
        0 < num_heads <= 256
        and num_heads % num_kv_heads == 0
        and num_heads // num_kv_heads <= 64,
        "at most 256 heads, in equal groups of at most 64",
    )

    if input_layout == "TND":
        queries, ends = query, actual_seq_lengths
        _check_tnd(query, ends, num_heads, num_kv_heads, block_size, inner_precise)
        _check_tnd_mask(atten_mask, sparse_mode, pre_tokens, next_tokens)
    else:
        _check_bsh(query, num_heads, block_size, inner_precise)
        queries = query.view(len(query), num_heads, -1)
        ends = list(range(1, len(query) + 1))
    spans, lengths = list(pairwise([0, *ends])), actual_seq_lengths_kv
    if block_table is None:
        require(input_layout == "TND", "only TND is emulated without pages")
        key, value, block_table, lengths = _as_pages(key, value, lengths)
        block_size = 1
    _check_pages(key, value, block_table, block_size, lengths, len(spans))
    require(
        key.shape[2] == num_kv_heads * queries.shape[2] <= 65535,
        "a cache row must be KV heads times head size, and at most 65535",
    )
    decoding = all(end - start <= 1 for start, end in spans)
    require(not decoding or max(lengths) <= 262144, "decoding takes 262144 keys")
    given = None
    if input_layout == "BSH" and atten_mask is not None:
        given = _decode_mask(atten_mask, block_table, block_size)
    # With one query for each request, sparse_mode and its band are ignored.
    band = {3: (None, 0), 4: (pre_tokens, next_tokens)}.get(sparse_mode)
    if decoding:
        band = None

    # The fast mode is taken to keep scores in float16. bfloat16 has no such mode.
    fast = inner_precise and query.dtype == torch.float16
    score_dtype = torch.float16 if fast else torch.float32
    out = torch.zeros_like(queries)
    for request, ((start, end), length) in enumerate(zip(spans, lengths, strict=True)):
        blocks = block_table[request, : -(-length // block_size)].long()
        # The device checks no id, and would read someone else's memory.
        require(((blocks >= 0) & (blocks < len(key))).all(), "a block id is invalid")
        keys, values = (
            plane[blocks].flatten(0, 1)[:length].unflatten(1, (num_kv_heads, -1))
            for plane in (key, value)
        )
        for first in range(start, end, _QUERIES_AT_ONCE):
            rows = slice(first, min(first + _QUERIES_AT_ONCE, end))
            positions = torch.arange(rows.start, rows.stop) + length - end
            hidden = _outside(band, positions, length)
            if given is not None:
                hidden = given[request, None, :length]
            out[rows] = _attend(queries[rows], keys, values, hidden, scale, score_dtype)
    return out.view_as(query), torch.empty(0, dtype=torch.float32)


@operator("npu_fused_infer_attention_score.out", queued=True)
def attention_into(*args, workspace, attention_out, softmax_lse, **kwargs):
    _require_contiguous(attention_out)
    require(attention_out.shape == args[0].shape, "the result must be like the query")
    attention_out.copy_(fused_infer_attention_score(*args, **kwargs)[0])


class _Binding:
    """torch-npu takes the results of an `out` overload as one list."""

    def __init__(self, packet):
        self._packet = packet

    def __call__(self, *args, **kwargs):
        return self._packet(*args, **kwargs)

    def out(self, *args, out, **kwargs):
        results = {"attention_out": out[0], "softmax_lse": out[1]}
        return self._packet.out(*args, **kwargs, **results)


emulated["npu_fused_infer_attention_score"] = _Binding(
    torch.ops.npu.npu_fused_infer_attention_score
)


@operator("_npu_fused_infer_attention_score_get_max_workspace")
def attention_workspace(*args, **kwargs):
    return torch.empty(1024, dtype=torch.uint8)


def _as_pages(key, value, ends):
    """Each token as a block. Without pages, the keys' lengths are cumulative too."""
    require(ends[-1] == len(key), "KV lengths must end at the number of keys")
    starts = torch.tensor([0, *ends[:-1]], dtype=torch.int32)
    lengths = [end - start for start, end in pairwise([0, *ends])]
    table = starts[:, None] + torch.arange(max(lengths), dtype=torch.int32)
    return key.flatten(1)[:, None], value.flatten(1)[:, None], table, lengths


def _attend(queries, keys, values, hidden, scale, score_dtype):
    """A hidden value is still read, so a NaN there spreads through its zero weight."""
    if not len(keys):
        return 0
    grouped = queries.float().unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys.float())
    scores = scores.to(score_dtype).float().mul_(scale).masked_fill_(hidden, -torch.inf)
    weights = scores.sub_(scores.amax(dim=-1, keepdim=True)).exp_()
    weights[:, :, hidden.all(dim=-1)] = 0
    # The matrix unit multiplies 16-bit operands, and sums in fp32.
    narrowed = weights.to(values.dtype).float()
    sums = torch.einsum("hgqk,khd->hgqd", narrowed, values.float())
    sums /= weights.sum(dim=-1, keepdim=True).clamp_(min=1)
    return sums.flatten(0, 1).transpose(0, 1)


def _outside(band, positions, length):
    behind = positions[:, None] - torch.arange(length)
    if band is None:
        return torch.zeros_like(behind, dtype=torch.bool)
    before, after = band
    return (behind < -after) | (behind > (length if before is None else before))


def _require_unused(arguments):
    for name, given in arguments.items():
        unused = given is None or (isinstance(given, int) and not given)
        require(unused, f"{name} is not emulated")


def _require_contiguous(*tensors):
    require(
        all(tensor is None or tensor.is_contiguous() for tensor in tensors),
        "tensors must be contiguous",
    )


def _require_contiguous_caches(*caches):
    _require_contiguous(*(cache[0] if is_cann_9_2 else cache for cache in caches))


def _check_tnd(query, ends, num_heads, num_kv_heads, block_size, inner_precise):
    require(ends and len(ends) <= 4096, "TND needs 1 to 4096 query lengths")
    require(
        all(a <= b for a, b in pairwise([0, *ends])) and ends[-1] == len(query),
        "query lengths must be cumulative, and end at the number of tokens",
    )
    require(query.shape[1] == num_heads, "num_heads must be the query's")
    head_size, grouped = query.shape[2], num_heads != num_kv_heads
    require(
        head_size in (64, 128)
        or (grouped and head_size <= 256 and head_size % 16 == 0),
        f"TND does not take these heads at size {head_size}",
    )
    smaller = head_size in (64, 128) and block_size in range(16, 128, 16)
    require(block_size == 128 or smaller, f"TND takes no block size of {block_size}")
    has_fast_mode = query.dtype == torch.float16 and not grouped
    require(
        inner_precise == 0 or (inner_precise == 1 and has_fast_mode),
        f"TND does not take inner_precise {inner_precise} here",
    )


def _check_tnd_mask(mask, sparse_mode, pre_tokens, next_tokens):
    require(sparse_mode in (0, 3, 4), "TND takes sparse_mode 0, 3 or 4")
    if sparse_mode == 0:
        require(mask is None, "TND takes no mask with sparse_mode 0")
        return
    square = (_MASK_SIZE, _MASK_SIZE)
    require(
        mask is not None and mask.shape in (square, (1, *square), (1, 1, *square)),
        "sparse_mode 3 and 4 need a 2048 x 2048 mask",
    )
    # The device trusts the caller here, and gives a wrong answer for any other mask.
    require(
        torch.equal(mask.flatten().view(torch.int64), _causal_mask()),
        "the mask must be 1 strictly above its diagonal and 0 elsewhere",
    )
    require(sparse_mode == 3 or pre_tokens + next_tokens >= 0, "the band is empty")


@cache
def _causal_mask():
    """Eight bytes to a word, which compares faster."""
    ones = torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.int8)
    return ones.triu(1).flatten().view(torch.int64)


def _check_bsh(query, num_heads, block_size, inner_precise):
    require(query.shape[1] == 1, "BSH is emulated only for decoding")
    head_size, remainder = divmod(query.shape[2], num_heads)
    require(
        not remainder and head_size <= 512 and head_size % 16 == 0,
        "the head size must be a multiple of 16, up to 512",
    )
    require(block_size in range(16, 513, 16), f"no block size of {block_size}")
    require(inner_precise in (0, 1), "decoding takes inner_precise 0 or 1")


def _decode_mask(mask, block_table, block_size):
    batch, width = block_table.shape
    require(
        mask.shape[:-1] in ((batch,), (batch, 1), (batch, 1, 1))
        and mask.shape[-1] >= width * block_size,
        "a decode mask needs a row for each request, as wide as the block table",
    )
    require(((mask == 0) | (mask == 1)).all(), "a mask holds only 0 and 1")
    return mask.view(batch, -1).bool()


def _check_pages(key, value, block_table, block_size, lengths, num_requests):
    require(
        key.shape == value.shape and key.dim() == 3 and key.shape[1] == block_size,
        "key and value must both be [blocks, block_size, KV heads * head size]",
    )
    require(
        lengths and len(lengths) == num_requests and min(lengths) >= 0,
        "paged attention needs a KV length for each request",
    )
    needed = [-(-length // block_size) for length in lengths]
    require(
        block_table.dtype == torch.int32
        and block_table.dim() == 2
        and len(block_table) == num_requests
        and block_table.shape[1] >= max(needed),
        "block_table must be int32, with a wide enough row for each request",
    )
    require(sum(needed) <= len(key), "the requests name more blocks than the cache has")
