"""Times our paged attention beside vLLM's Triton kernel and PyTorch's FlashAttention.

Run on a GPU: python -m benchmarks.attention

Each kernel is replayed from a graph, over enough layers that none stays in the L2
cache. FlashAttention gets contiguous keys and values, which spares it the paging.
"""

import argparse
from dataclasses import dataclass, replace
from functools import partial
from importlib import util
from itertools import accumulate

import torch
import triton

from platform_plugins.attention.stock import TRITON_ATTN
from platform_plugins.kernels.conformance.attention import TRITON_PAGED
from platform_plugins.kernels.conformance.attention_inputs import Inputs
from platform_plugins.kernels.conformance.compare import TOLERANCES, compare
from platform_plugins.kernels.conformance.timing import Launch, microseconds

DEVICE = torch.device("cuda")
BLOCK_SIZE = 16
MAX_MODEL_LEN = 32768
ROTATED_BYTES = 256 << 20


@dataclass(frozen=True)
class Shape:
    name: str
    requests: list[tuple[int, int]]
    """For each request: its new tokens, and its tokens in all."""
    num_heads: int = 32
    num_kv_heads: int = 8
    head_size: int = 128

    @property
    def cache_bytes(self) -> int:
        tokens = sum(total for _, total in self.requests)
        return tokens * self.num_kv_heads * 2 * self.head_size * 2


def decode(batch: int, context: int, *heads: int) -> Shape:
    return Shape(f"decode {batch} x {context}", [(1, context)] * batch, *heads)


def prefill(batch: int, length: int, *heads: int) -> Shape:
    return Shape(f"prefill {batch} x {length}", [(length, length)] * batch, *heads)


SHAPES = [
    decode(1, 512),
    decode(1, 4096),
    decode(1, 32768),
    decode(8, 1024),
    decode(8, 16384),
    decode(24, 8192),
    decode(64, 512),
    decode(64, 4096),
    decode(256, 128),
    decode(256, 2048),
    Shape("decode 32 ragged, to 16384", [(1, 16 * n * n) for n in range(1, 33)]),
    Shape("verify 8 x 4 of 4096", [(4, 4096)] * 8),
    prefill(1, 128),
    prefill(1, 1024),
    prefill(1, 8192),
    prefill(16, 512),
    Shape("chunk 64 of 16384", [(64, 16384)]),
    Shape("chunk 2048 of 16384", [(2048, 16384)]),
    Shape("mixed 64 + 8 x 256", [(1, 256)] * 8 + [(64, 64)]),
    Shape("mixed 512 + 32 x 2048", [(1, 2048)] * 32 + [(512, 512)]),
    Shape("mixed 2048 + 4 x 16384", [(1, 16384)] * 4 + [(2048, 2048)]),
    decode(32, 4096, 32, 8, 64),
    prefill(1, 4096, 32, 8, 64),
    decode(32, 4096, 16, 4, 256),
    prefill(1, 4096, 16, 4, 256),
]


def make_layers(shape: Shape, dtype: torch.dtype) -> list[Inputs]:
    """Layers with a cache each, whose blocks are handed out in random order."""
    new, totals = zip(*shape.requests, strict=True)
    counts = [triton.cdiv(total, BLOCK_SIZE) for total in totals]
    table = torch.zeros(len(counts), MAX_MODEL_LEN // BLOCK_SIZE, dtype=torch.int32)
    owned = torch.randperm(sum(counts)).split(counts)
    for row, blocks in zip(table, owned, strict=True):
        row[: len(blocks)] = blocks
    random = partial(torch.randn, dtype=dtype, device=DEVICE)
    integers = partial(torch.tensor, dtype=torch.int32, device=DEVICE)
    num_layers = min(triton.cdiv(ROTATED_BYTES, shape.cache_bytes), 256)
    caches = random(
        num_layers, sum(counts), BLOCK_SIZE, shape.num_kv_heads, 2 * shape.head_size
    ).transpose(2, 3)
    first = Inputs(
        random(sum(new), shape.num_heads, shape.head_size),
        caches[0],
        integers([0, *accumulate(new)]),
        integers(totals),
        table.to(DEVICE),
        max(new),
        shape.head_size**-0.5,
    )
    return [replace(first, kv_cache=cache) for cache in caches]


def prepare_flash(inputs: Inputs) -> Launch:
    lengths, query = inputs.seq_lens.tolist(), inputs.query
    slots = torch.arange(MAX_MODEL_LEN, device=DEVICE)
    requests, positions = (slots < inputs.seq_lens[:, None]).nonzero(as_tuple=True)
    blocks = inputs.block_table[requests, positions // BLOCK_SIZE]
    entries = inputs.kv_cache[blocks, :, positions % BLOCK_SIZE]
    keys, values = (half.contiguous() for half in entries.chunk(2, dim=-1))
    # Only the fixed-length form splits long keys, so it is used where it can be.
    if len(set(lengths)) == 1 and len(query) == len(lengths) * inputs.max_query_len:
        tensors = [t.unflatten(0, (len(lengths), -1)) for t in (query, keys, values)]
        starts = [None, None]
    else:
        tensors = [query, keys, values]
        key_starts = inputs.seq_lens.new_tensor([0, *accumulate(lengths)])
        starts = [inputs.query_start_loc, key_starts]
    forward = torch.ops.aten._flash_attention_forward
    arguments = (*tensors, *starts, inputs.max_query_len, max(lengths), 0, True, False)
    return lambda: forward(*arguments)[0]


def measure(shape: Shape, dtype: torch.dtype) -> dict[str, float]:
    """Microseconds for each kernel, after checking that they agree."""
    layers = make_layers(shape, dtype)
    output = torch.empty_like(layers[0].query)
    kernels = {"ours": partial(TRITON_PAGED.prepare, output=output)}
    if util.find_spec("vllm"):
        kernels["vllm"] = partial(TRITON_ATTN.prepare, output=output)
    if torch.backends.cuda.is_flash_attention_available() and (
        torch.cuda.is_bf16_supported(False)  # both begin with Ampere
    ):
        kernels["flash"] = prepare_flash
    timings, ours = {}, None
    for name, prepare in kernels.items():
        launches = [prepare(layer) for layer in layers]
        output.fill_(torch.nan)
        returned = launches[0]()
        result = (output if returned is None else returned).reshape_as(output).float()
        ours = result if ours is None else ours
        compare(result, ours, 2 * TOLERANCES[dtype])
        timings[name] = microseconds(launches, DEVICE)
    return timings


def copy_bandwidth() -> float:
    """Bytes read plus written per microsecond, by a large copy."""
    source = torch.randn(1 << 28, device=DEVICE)
    target = torch.empty_like(source)
    # A kernel, since a graph would hand a plain copy to the slower copy engine.
    copy = partial(torch.neg, source, out=target)
    return 2 * source.nbytes / microseconds([copy], DEVICE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    dtype = getattr(torch, parser.parse_args().dtype)
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU, and torch sees none.")
    torch.manual_seed(0)
    bandwidth = copy_bandwidth()
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton "
        f"{triton.__version__}, {dtype}; a copy moves {bandwidth / 1e6:.2f} TB/s\n\n"
        "| Batch | Heads | Ours, µs | Against vLLM's Triton | Against FlashAttention "
        "| Share of bandwidth |\n|---|---|--:|--:|--:|--:|"
    )
    for shape in SHAPES:
        timings = measure(shape, dtype)
        ours = timings["ours"]
        cells = [
            shape.name,
            f"{shape.num_heads}/{shape.num_kv_heads} x {shape.head_size}",
            f"{ours:.1f}",
            *(
                f"{timings[peer] / ours:.2f}x" if peer in timings else "absent"
                for peer in ("vllm", "flash")
            ),
        ]
        is_decode = all(new == 1 for new, _ in shape.requests)
        cells.append(f"{shape.cache_bytes / ours / bandwidth:.0%}" if is_decode else "")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
