"""The device code of paged attention.

A request has one row for each of its new tokens and each of the GROUP query heads that
share a KV head. A tile is BLOCK_M consecutive rows of one request, so any GROUP packs
without gaps. A program runs one tile against one split of the keys that it can see.

A tile whose keys fit one split writes the output itself. Otherwise each split leaves
fp32 partials, which `merge_splits` combines. Both kernels work this out from the
lengths on the device, so a captured graph stays right when the lengths change.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

# Which requests a launch serves. A short one has few enough rows for a decode tile.
ALL = tl.constexpr(0)
SHORT = tl.constexpr(1)
LONG = tl.constexpr(2)

_LOG2_E = tl.constexpr(1.4426950408889634)
_SEARCH_WIDTH = tl.constexpr(128)
_MERGE_WIDTH = tl.constexpr(16)

# These change from step to step; specializing on them would compile while serving.
_PER_BATCH = ["starts_ptr", "seq_lens_ptr", "num_requests", "num_splits", "serves"]


@triton.jit
def _first_tile(start, request, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    """Numbers the tiles without a prefix sum, leaving each request enough of them."""
    # Rows come in multiples of gcd(GROUP, BLOCK_M), which bounds a last tile's slack.
    slack = BLOCK_M - tl.minimum(GROUP & -GROUP, BLOCK_M)
    return (start * GROUP + request * slack) // BLOCK_M


@triton.jit
def _locate(
    starts_ptr,
    seq_lens_ptr,
    num_requests,
    serves,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SHORT_ROWS: tl.constexpr,
):
    """This program's request, first token, tokens cached before, and range of rows."""
    # Backwards, since a prompt's last tiles see the most keys and should start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // NUM_KV_HEADS
    request = tile
    if serves != SHORT:
        request = -1
        for base in range(0, num_requests, _SEARCH_WIDTH):
            others = base + tl.arange(0, _SEARCH_WIDTH)
            exists = others < num_requests
            starts = tl.load(starts_ptr + others, mask=exists, other=0).to(tl.int32)
            begun = exists & (_first_tile(starts, others, GROUP, BLOCK_M) <= tile)
            request += tl.sum(begun.to(tl.int32))
        request = tl.maximum(request, 0)

    start = tl.load(starts_ptr + request).to(tl.int32)
    query_len = tl.load(starts_ptr + request + 1).to(tl.int32) - start
    num_cached = tl.load(seq_lens_ptr + request).to(tl.int32) - query_len
    first_row = (tile - _first_tile(start, request, GROUP, BLOCK_M)) * BLOCK_M
    first_row = tl.where(serves == SHORT, 0, first_row)
    num_rows = query_len * GROUP
    skipped = (serves == tl.where(num_rows <= SHORT_ROWS, LONG, SHORT)) | (
        first_row < 0
    )
    end_row = tl.where(skipped, first_row, tl.minimum(first_row + BLOCK_M, num_rows))
    return request, start, num_cached, first_row, end_row


@triton.jit
def _split_keys(
    first_position,
    last_position,
    num_splits,
    WINDOW: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MIN_SPLIT: tl.constexpr,
):
    """The first key that a tile sees, the keys in a split, and the splits in use."""
    first_key = 0
    if WINDOW:
        first_key = tl.maximum(first_position - WINDOW + 1, 0)
    num_keys = tl.maximum(last_position + 1 - first_key, 1)
    per_split = tl.maximum(tl.cdiv(num_keys, num_splits), MIN_SPLIT)
    per_split = tl.cdiv(per_split, BLOCK_N) * BLOCK_N
    return first_key, per_split, tl.cdiv(num_keys, per_split)


@triton.jit
def _score_scales(scale, k_scale_ptr, SCALED_EARLY: tl.constexpr):
    """What turns q.k into a score, and what turns a kept score into a power of two."""
    scale = tl.cast(scale, tl.float32)
    if k_scale_ptr is not None:
        scale *= tl.load(k_scale_ptr)
    return scale, _LOG2_E * (1.0 if SCALED_EARLY else scale)


@triton.jit
def _load(pointers, mask, dtype: tl.constexpr, FP8_BITS: tl.constexpr):
    """Loads cache entries as `dtype`, which holds every float8 value exactly."""
    entries = tl.load(pointers, mask=mask, other=0.0)
    if FP8_BITS is not None:
        # The chip has no such type, so its bits are moved into a float16's places.
        bits = entries.to(tl.uint16)
        if FP8_BITS == "e5m2":
            entries = (bits << 8).to(tl.float16, bitcast=True)
        else:
            moved = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
            is_nan = (bits & 0x7F) == 0x7F if FP8_BITS == "e4m3fn" else bits == 0x80
            moved = tl.where(is_nan, 0x7E00, moved).to(tl.uint16)
            entries = moved.to(tl.float16, bitcast=True)
            entries *= 256.0 if FP8_BITS == "e4m3fn" else 128.0
    return entries.to(dtype)


@triton.jit
def _or_zero(peak):
    """A peak to subtract: in a row that has seen no key yet, -inf - -inf is NaN."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def _normalizer(peak, total, unit, position, head, sinks_ptr, v_scale_ptr):
    """The factor that turns a row's weighted sum of values into its output."""
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head).to(tl.float32)
        total += tl.exp2(sink * _LOG2_E - peak * unit)
    # A padding token comes before every key. No other row is excused from 0 / 0.
    factor = 1.0 / tl.where(position < 0, 1.0, total)
    if v_scale_ptr is not None:
        factor *= tl.load(v_scale_ptr)
    return factor


@triton.jit(do_not_specialize=[*_PER_BATCH, "table_ptr", "table_stride"])
def attend(
    query_ptr,
    cache_ptr,
    output_ptr,
    partials_ptr,
    starts_ptr,
    seq_lens_ptr,
    table_ptr,
    slopes_ptr,
    sinks_ptr,
    k_scale_ptr,
    v_scale_ptr,
    scale,
    num_requests,
    num_splits,
    serves,
    table_stride,
    query_token_stride,
    query_head_stride,
    output_token_stride,
    output_head_stride,
    block_stride,
    kv_head_stride,
    slot_stride,
    entry_stride,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALED_EARLY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SHORT_ROWS: tl.constexpr,
    MIN_SPLIT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    FP8_BITS: tl.constexpr,
    HEAD_CHUNK: tl.constexpr,
    PEEL: tl.constexpr,
):
    """Grid: (tiles * NUM_KV_HEADS, num_splits)."""
    request, start, num_cached, first_row, end_row = _locate(
        starts_ptr,
        seq_lens_ptr,
        num_requests,
        serves,
        NUM_KV_HEADS,
        GROUP,
        BLOCK_M,
        SHORT_ROWS,
    )
    first_position = num_cached + first_row // GROUP
    last_position = num_cached + (end_row - 1) // GROUP
    first_key, per_split, splits_used = _split_keys(
        first_position, last_position, num_splits, WINDOW, BLOCK_N, MIN_SPLIT
    )
    split = tl.program_id(1)
    if (first_row >= end_row) | (split >= splits_used):
        return
    first_key += split * per_split
    end_key = tl.minimum(first_key + per_split, last_position + 1)

    kv_head = tl.program_id(0) % NUM_KV_HEADS
    # Spare rows repeat the last real one, so that they need no mask until the store.
    rows = tl.minimum(first_row + tl.arange(0, BLOCK_M), end_row - 1)
    tokens = (start + rows // GROUP).to(tl.int64)
    heads = kv_head * GROUP + rows % GROUP
    positions = num_cached + rows // GROUP
    dims = tl.arange(0, HEAD_PADDED)[None, :]
    in_head = dims < HEAD_SIZE
    dtype = query_ptr.dtype.element_ty
    query_rows = query_ptr + tokens * query_token_stride + heads * query_head_stride
    if not HEAD_CHUNK:
        queries = tl.load(query_rows[:, None] + dims, mask=in_head, other=0.0)
    if slopes_ptr is not None:
        slopes = tl.load(slopes_ptr + heads).to(tl.float32)
    scale, unit = _score_scales(scale, k_scale_ptr, SCALED_EARLY)
    # A cache can hold more than 2**31 values.
    cache_ptr += kv_head.to(tl.int64) * kv_head_stride
    table_ptr += request.to(tl.int64) * table_stride

    peak = tl.full([BLOCK_M], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    sums = tl.zeros([BLOCK_M, HEAD_PADDED], tl.float32)

    # With PEEL, a first loop takes the steps that lie before every row, unmasked.
    diagonal = first_key
    if PEEL:
        shared = tl.maximum(tl.minimum(first_position + 1, end_key) - first_key, 0)
        diagonal += shared // BLOCK_N * BLOCK_N
    for masked in tl.static_range(0 if PEEL else 1, 2):
        begin = diagonal if masked else first_key
        end = end_key if masked else diagonal
        for step in range(begin, end, BLOCK_N):
            keys = step + tl.arange(0, BLOCK_N)
            # Slots past the end may hold NaN, and a zero weight times NaN is NaN.
            stored = keys < end if masked else tl.full([BLOCK_N], True, tl.int1)
            index = keys.to(tl.uint32)  # divides in fewer instructions
            blocks = tl.load(table_ptr + index // BLOCK_SIZE, mask=stored, other=0)
            slots = (index % BLOCK_SIZE).to(tl.int64) * slot_stride
            entries = (cache_ptr + (blocks.to(tl.int64) * block_stride + slots))[
                :, None
            ]
            readable = stored[:, None] & in_head

            # q.k can pass 65504 with every input well inside float16's range.
            scores = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
            if HEAD_CHUNK:
                for offset in range(0, HEAD_SIZE, HEAD_CHUNK):
                    part = offset + tl.arange(0, HEAD_CHUNK)[None, :]
                    in_part = part < HEAD_SIZE
                    q = tl.load(query_rows[:, None] + part, mask=in_part, other=0.0)
                    mask = stored[:, None] & in_part
                    k = _load(entries + part * entry_stride, mask, dtype, FP8_BITS)
                    scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee")
            else:
                k = _load(entries + dims * entry_stride, readable, dtype, FP8_BITS)
                scores = tl.dot(queries, tl.trans(k), scores, input_precision="ieee")

            if SCALED_EARLY:
                scores *= scale
            if SOFT_CAP > 0:
                # tanh, in the form that gives 1 and not inf / inf when exp overflows.
                grown = tl.exp2(scores * (2 * _LOG2_E / SOFT_CAP))
                scores = SOFT_CAP - 2 * SOFT_CAP / (grown + 1)
            distance = positions[:, None] - keys[None, :]
            if slopes_ptr is not None:
                scores -= slopes[:, None] * distance.to(tl.float32)
            if masked:
                scores = tl.where(distance >= 0, scores, float("-inf"))
            if WINDOW:
                scores = tl.where(distance < WINDOW, scores, float("-inf"))

            # Subtract, then scale. Fused the other way round, the rounding error of a
            # peak near 1e10 would be left in the exponent and overflow it.
            new_peak = tl.maximum(peak, tl.max(scores, axis=1))
            base = _or_zero(new_peak)
            weights = tl.exp2((scores - base[:, None]) * unit)
            decay = tl.exp2((peak - base) * unit)
            peak = new_peak
            total = total * decay + tl.sum(weights, axis=1)
            v_entries = entries + (HEAD_SIZE + dims) * entry_stride
            v = _load(v_entries, readable, dtype, FP8_BITS)
            sums *= decay[:, None]
            sums = tl.dot(weights.to(dtype), v, sums, input_precision="ieee")

    is_real = first_row + tl.arange(0, BLOCK_M) < end_row
    if splits_used == 1:
        factor = _normalizer(
            peak, total, unit, positions, heads, sinks_ptr, v_scale_ptr
        )
        targets = output_ptr + tokens * output_token_stride + heads * output_head_stride
        result = (sums * factor[:, None]).to(output_ptr.dtype.element_ty)
        tl.store(targets[:, None] + dims, result, mask=is_real[:, None] & in_head)
    else:
        # A split's partials: its sums, then its peaks, then its totals.
        record = tl.program_id(0).to(tl.int64) * num_splits + split
        partials_ptr += record * (BLOCK_M * (HEAD_PADDED + 2))
        local = tl.arange(0, BLOCK_M)
        sums_ptr = partials_ptr + local[:, None] * HEAD_PADDED + dims
        tl.store(sums_ptr, sums, mask=is_real[:, None])
        tl.store(partials_ptr + BLOCK_M * HEAD_PADDED + local, peak, mask=is_real)
        tl.store(
            partials_ptr + BLOCK_M * (HEAD_PADDED + 1) + local, total, mask=is_real
        )


@triton.jit(do_not_specialize=_PER_BATCH)
def merge_splits(
    output_ptr,
    partials_ptr,
    starts_ptr,
    seq_lens_ptr,
    sinks_ptr,
    k_scale_ptr,
    v_scale_ptr,
    scale,
    num_requests,
    num_splits,
    serves,
    output_token_stride,
    output_head_stride,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALED_EARLY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SHORT_ROWS: tl.constexpr,
    MIN_SPLIT: tl.constexpr,
):
    """Grid: (tiles * NUM_KV_HEADS, any number of programs to share a tile's rows)."""
    _, start, num_cached, first_row, end_row = _locate(
        starts_ptr,
        seq_lens_ptr,
        num_requests,
        serves,
        NUM_KV_HEADS,
        GROUP,
        BLOCK_M,
        SHORT_ROWS,
    )
    first_position = num_cached + first_row // GROUP
    last_position = num_cached + (end_row - 1) // GROUP
    splits_used = _split_keys(
        first_position, last_position, num_splits, WINDOW, BLOCK_N, MIN_SPLIT
    )[2]
    if splits_used == 1:
        return
    unit = _score_scales(scale, k_scale_ptr, SCALED_EARLY)[1]
    dims = tl.arange(0, HEAD_PADDED)
    record_size: tl.constexpr = BLOCK_M * (HEAD_PADDED + 2)
    partials_ptr += tl.program_id(0).to(tl.int64) * num_splits * record_size

    for local in range(tl.program_id(1), end_row - first_row, tl.num_programs(1)):
        peak = tl.full([], float("-inf"), tl.float32)
        total = tl.full([], 0.0, tl.float32)
        sums = tl.zeros([HEAD_PADDED], tl.float32)
        for first_split in range(0, splits_used, _MERGE_WIDTH):
            splits = first_split + tl.arange(0, _MERGE_WIDTH)
            written = splits < splits_used
            records = partials_ptr + splits * record_size
            peaks_ptr = records + BLOCK_M * HEAD_PADDED + local
            peaks = tl.load(peaks_ptr, mask=written, other=float("-inf"))
            totals = tl.load(peaks_ptr + BLOCK_M, mask=written, other=0.0)
            parts_ptr = records[:, None] + local * HEAD_PADDED + dims[None, :]
            parts = tl.load(parts_ptr, mask=written[:, None], other=0.0)

            new_peak = tl.maximum(peak, tl.max(peaks))
            weights = tl.exp2((peaks - _or_zero(new_peak)) * unit)
            decay = tl.exp2((peak - _or_zero(new_peak)) * unit)
            peak = new_peak
            total = total * decay + tl.sum(totals * weights)
            sums = sums * decay + tl.sum(parts * weights[:, None], axis=0)

        row = first_row + local
        head = tl.program_id(0) % NUM_KV_HEADS * GROUP + row % GROUP
        factor = _normalizer(
            peak, total, unit, num_cached + row // GROUP, head, sinks_ptr, v_scale_ptr
        )
        token = (start + row // GROUP).to(tl.int64)
        target = output_ptr + token * output_token_stride + head * output_head_stride
        result = (sums * factor).to(output_ptr.dtype.element_ty)
        tl.store(target + dims, result, mask=dims < HEAD_SIZE)
