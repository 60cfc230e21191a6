"""Times our quantized matmuls on Llama 3 8B's layers, beside a float16 matmul.

Run on a GPU: python -m benchmarks.quantized_gemm

Each kernel is replayed from a graph, over enough copies of the weight that none stays
in the L2 cache. PyTorch's int4 kernel takes bfloat16 only. Marlin needs vLLM.
"""

import argparse
import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from importlib import util

import torch
import torch.nn.functional as F
import triton

from platform_plugins.kernels.conformance.compare import TOLERANCES, compare
from platform_plugins.kernels.conformance.timing import microseconds
from platform_plugins.kernels.quantized.dequantize import dequantize
from platform_plugins.kernels.quantized.samples import random_weight
from platform_plugins.kernels.quantized.triton_gemm import TritonGemm
from platform_plugins.kernels.quantized.weight import PackedWeight

DEVICE = torch.device("cuda")
GROUP_SIZE = 128
ROTATED_BYTES = 256 << 20
LAYERS = {
    "qkv": (6144, 4096),
    "output": (4096, 4096),
    "gate and up": (28672, 4096),
    "down": (4096, 14336),
}
ENCODINGS = ("int4", "Q4_0", "Q4_K", "Q6_K", "Q8_0")

Matmul = Callable[[torch.Tensor], torch.Tensor]


def float16(weight: PackedWeight) -> Matmul:
    return partial(F.linear, weight=dequantize(weight).half())


def pytorch_int4(weight: PackedWeight) -> Matmul:
    assert weight.scales is not None
    # It wants the even column in a byte's high half.
    packed = torch._convert_weight_to_int4pack(weight.data << 4 | weight.data >> 4, 8)
    scales = weight.scales.T.bfloat16()
    pairs = torch.stack((scales, torch.zeros_like(scales)), dim=-1).contiguous()
    return partial(_call_pytorch_int4, packed, pairs)


def _call_pytorch_int4(
    packed: torch.Tensor, pairs: torch.Tensor, x: torch.Tensor
) -> torch.Tensor:
    return torch._weight_int4pack_mm(x, packed, GROUP_SIZE, pairs)


def marlin(weight: PackedWeight) -> Matmul:
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    assert weight.scales is not None
    n, k = weight.out_features, weight.in_features
    qweight = weight.data.view(torch.int32).T.contiguous()  # as GPTQ stores it
    scales = weight.scales.T.contiguous()
    return partial(
        marlin_utils.apply_gptq_marlin_linear,
        weight=_custom_ops.gptq_marlin_repack(qweight, k, n, 4),
        weight_scale=marlin_utils.marlin_permute_scales(scales, k, n, GROUP_SIZE),
        weight_zp=marlin_utils.marlin_make_empty(DEVICE),
        workspace=marlin_utils.marlin_make_workspace_new(DEVICE, 4),
        wtype=scalar_types.uint4b8,
        output_size_per_partition=n,
        input_size_per_partition=k,
    )


def contenders(
    shape: tuple[int, int], encodings: list[str]
) -> Iterator[tuple[str, PackedWeight, list[Matmul], torch.dtype]]:
    def draw(name: str) -> PackedWeight:
        options = {"seed": 0, "group_size": GROUP_SIZE, "symmetric": True}
        # Drawing every row on the host would take longer than the benchmark.
        some = random_weight(name, 509, shape[1], **options).to(DEVICE)
        return some.rows(torch.arange(shape[0], device=DEVICE) % 509)

    def copies(matmul: Matmul, nbytes: int) -> list[Matmul]:
        return [copy.deepcopy(matmul) for _ in range(1 + ROTATED_BYTES // nbytes)]

    half, int4 = torch.float16, draw("int4")
    yield "float16", int4, copies(float16(int4), 2 * shape[0] * shape[1]), half
    for name in encodings:
        weight = draw(name)
        yield name, weight, copies(TritonGemm(weight, half), weight.nbytes), half
    if torch.cuda.is_available() and torch.cuda.is_bf16_supported(False):
        theirs = copies(pytorch_int4(int4), int4.nbytes)
        yield "PyTorch int4", int4, theirs, torch.bfloat16
    if util.find_spec("vllm") and not torch.version.hip:
        yield "Marlin", int4, copies(marlin(int4), int4.nbytes), half


def measure(
    token_counts: list[int], encodings: list[str]
) -> dict[int, dict[str, Counter[str]]]:
    """Microseconds by tokens, layer and kernel, after checking each result."""
    times = {n: defaultdict(Counter) for n in token_counts}
    for layer, shape in LAYERS.items():
        for name, weight, matmuls, dtype in contenders(shape, encodings):
            exact = dequantize(weight).double()
            for num_tokens in token_counts:
                x = torch.randn(num_tokens, shape[1], dtype=dtype, device=DEVICE)
                compare(matmuls[0](x).double(), x.double() @ exact.T, TOLERANCES[dtype])
                elapsed = microseconds([partial(f, x) for f in matmuls], DEVICE)
                times[num_tokens][layer][name] = elapsed
    for layers in times.values():
        layers["all four"] = sum(layers.values(), Counter())
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 64, 2048])
    parser.add_argument("--encodings", nargs="+", default=ENCODINGS)
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, ", end="")
    print(f"Triton {triton.__version__}. Microseconds, and float16's time over them.\n")

    times = measure(args.tokens, args.encodings)
    names = list(times[args.tokens[0]]["all four"])
    print("| Tokens | Layer |", " | ".join(names), "|")
    print("|---" * (len(names) + 2) + "|")
    for num_tokens, rows in times.items():
        for layer, row in rows.items():
            base = row["float16"]
            cells = [f"{row[n]:.1f} ({base / row[n]:.2f}x)" for n in names[1:]]
            print(f"| {num_tokens} | {layer} | {base:.1f} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
