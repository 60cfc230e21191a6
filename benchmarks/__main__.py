"""Runs the CPU platform and each of its peers side by side, on the same cores."""

import argparse
import shutil
from pathlib import Path

import torch

from benchmarks import comparisons, features, guards, report

NEED_LLAMA = (comparisons.small_gguf, comparisons.large, comparisons.experts_and_hybrid)
GROUPS = {
    group.__name__: group
    for group in (
        *NEED_LLAMA,
        comparisons.unquantized,
        comparisons.plain_experts,
        comparisons.four_bits,
        comparisons.small_floats,
        comparisons.scaling,
        *features.GROUPS,
        guards.guards,
        guards.preflight,
    )
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument(
        "--llama-server",
        default="llama-server",
        metavar="PROGRAM",
        help="llama.cpp's server, compiled for this CPU",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("build/benchmarks"),
        help="keeps the models, and gets ratios.png",
    )
    args = parser.parse_args()
    args.folder = args.folder.resolve()
    args.folder.mkdir(parents=True, exist_ok=True)

    capability = torch.backends.cpu.get_cpu_capability()
    print(f"{capability}, {torch.get_num_threads()} threads")
    results = []
    for name in args.only:
        if GROUPS[name] in NEED_LLAMA and not shutil.which(args.llama_server):
            print(f"Not run: {name}, which needs --llama-server.")
            continue
        for comparison in GROUPS[name](args):
            print(comparison, flush=True)
            results.append(comparison)
    if results:
        report.plot(results, args.folder / "ratios.png")
        print(f"The plot is {args.folder / 'ratios.png'}")


if __name__ == "__main__":
    main()
