"""What CANN documents for paged FusedInferAttentionScore on Atlas A2."""

import torch

DTYPES = (torch.float16, torch.bfloat16)
# The one size that every layout, head size and query length takes.
BLOCK_SIZE = 128
HEAD_SIZES = (64, 128, 256)
MAX_REQUESTS = 4096
MAX_DECODE_CONTEXT = 262_144
# The causal mask is this wide whatever the length of the prompt.
MASK_SIZE = 2048

_MAX_HEADS = 256
_MAX_GROUP = 64
_MAX_UNGROUPED_HEAD_SIZE = 128


def padded_head_size(head_size: int) -> int:
    """A head's width in the cache. Zeros add nothing to a score or to an output."""
    return min((size for size in HEAD_SIZES if size >= head_size), default=head_size)


def shape_objection(num_heads: int, num_kv_heads: int, head_size: int) -> str | None:
    """What the operator lacks for these heads, if anything."""
    if head_size > HEAD_SIZES[-1]:
        return f"heads wider than {HEAD_SIZES[-1]}"
    if head_size > _MAX_UNGROUPED_HEAD_SIZE and num_heads == num_kv_heads:
        return f"ungrouped heads wider than {_MAX_UNGROUPED_HEAD_SIZE}"
    if num_heads > _MAX_HEADS:
        return f"more than {_MAX_HEADS} heads"
    if num_heads > _MAX_GROUP * num_kv_heads:
        return f"more than {_MAX_GROUP} heads for each KV head"
    return None
