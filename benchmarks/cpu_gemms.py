"""Times the CPU's quantized GEMMs beside its dense ones, over a model's matmuls.

Run: python -m benchmarks.cpu_gemms [--model 1b] [--tokens 1 16 512] [int4 Q4_K ...]

A figure is the best time in milliseconds for every linear layer and the head, so the
weights come from memory and not from a cache. The head sees at most 16 tokens.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from cpu_plugin import HARDWARE
from platform_plugins.kernels.quantized.dequantize import ENCODINGS
from platform_plugins.kernels.quantized.samples import random_weight

DENSE = ("float16", "bfloat16", "float32")
HEAD_TOKENS = 16
Gemm = Callable[[torch.Tensor, None], torch.Tensor]


@dataclass(frozen=True)
class Model:
    num_layers: int
    hidden: int
    qkv: int
    intermediate: int
    vocabulary: int

    def shapes(self) -> list[tuple[int, int]]:
        """Each matmul's out_features and in_features, the head last."""
        layer = [
            (self.qkv, self.hidden),
            (self.hidden, self.hidden),
            (2 * self.intermediate, self.hidden),
            (self.hidden, self.intermediate),
        ]
        return [*layer * self.num_layers, (self.vocabulary, self.hidden)]


MODELS = {
    "135m": Model(30, 576, 960, 1536, 49152),
    "1b": Model(16, 2048, 3072, 8192, 128256),
}


def dense_gemm(dtype: torch.dtype, shape: tuple[int, int]) -> tuple[str, Gemm]:
    weight = torch.empty(shape, dtype=dtype).uniform_(-0.1, 0.1)
    kernel = next(k for k in HARDWARE.dense_gemms if k.load().supports(weight))
    return kernel.name, kernel.load()(weight)


def quantized_gemm(
    encoding: str,
    requested: str | None,
    shape: tuple[int, int],
    dtype: torch.dtype = torch.float16,
) -> tuple[str, Gemm]:
    weight = random_weight(encoding, *shape, seed=0, group_size=64)
    kernel = next(
        k
        for k in HARDWARE.quantized_gemms
        if requested in (None, k.name) and not k.load().objection(weight, dtype)
    )
    return kernel.name, kernel.load()(weight, dtype)


def milliseconds(
    gemms: list[Gemm], model: Model, dtype: torch.dtype, num_tokens: int, seconds: float
) -> float:
    inputs = [torch.randn(num_tokens, width).to(dtype) for _, width in model.shapes()]
    inputs[-1] = inputs[-1][:HEAD_TOKENS]
    # Each matmul's own best time, so that a busy machine still gives steady figures.
    best = [float("inf")] * len(gemms)
    deadline, passes = time.perf_counter() + seconds, 0
    while passes < 3 or time.perf_counter() < deadline:
        for index, (gemm, x) in enumerate(zip(gemms, inputs, strict=True)):
            start = time.perf_counter()
            gemm(x, None)
            best[index] = min(best[index], time.perf_counter() - start)
        passes += 1
    return 1000 * sum(best)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = [*DENSE, "int4", "int8", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K"]
    parser.add_argument("weights", nargs="*", default=default)
    parser.add_argument("--model", choices=MODELS, default="135m")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 512])
    parser.add_argument("--kernel", choices=[k.name for k in HARDWARE.quantized_gemms])
    parser.add_argument(
        "--dtype", choices=DENSE, default="float16", help="beside packed weights"
    )
    parser.add_argument("--seconds", type=float, default=0.5, help="for each figure")
    args = parser.parse_args()
    model = MODELS[args.model]

    capability = torch.backends.cpu.get_cpu_capability()
    print(f"{args.model}, {capability}, {torch.get_num_threads()} threads")
    print(f"{'weights':10}{'kernel':12}", *(f"{n:>4} tokens" for n in args.tokens))
    for name in args.weights:
        if name in DENSE:
            dtype = getattr(torch, name)
            make = partial(dense_gemm, dtype)
        elif model.hidden % ENCODINGS[name].block_weights:
            print(f"{name:10}does not divide a width of {model.hidden}")
            continue
        else:
            dtype = getattr(torch, args.dtype)
            make = partial(quantized_gemm, name, args.kernel, dtype=dtype)
        kernels, gemms = zip(*map(make, model.shapes()), strict=True)
        times = (
            milliseconds(list(gemms), model, dtype, n, args.seconds)
            for n in args.tokens
        )
        print(f"{name:10}{kernels[0]:12}", *(f"{t:11.1f}" for t in times), flush=True)


if __name__ == "__main__":
    main()
