"""What all the guards together cost a healthy float16 model: on against off.

The two servers take turns, so that a noisy machine slows both alike.
"""

import argparse
import re
import statistics
import timeit
from collections import defaultdict

import psutil
import torch
from transformers import AutoConfig

from benchmarks.cpu_serving import served_rate
from platform_plugins.kernels.row_scan import scan_rows
from tests.support.models import SMOLLM2
from tests.support.server import Server

# Never satisfied, so that every stream is equally long with the runaway guard watching.
GRAMMAR = {"ignore_eos": False, "structured_outputs": {"regex": "([a-z]+ )+\\x01"}}


def peak_memory(server):
    """The highest resident size of any of its processes, in MiB."""
    processes = psutil.Process(server.process.pid).children(recursive=True)
    statuses = [open(f"/proc/{p.pid}/status").read() for p in processes]  # noqa: SIM115
    return max(int(re.search(r"VmHWM:\s*(\d+)", s)[1]) for s in statuses) / 1024


def scan_seconds(rows, vocab_size):
    """The sentinel's part of a step, which is too small to see in a server's rate."""
    logits = torch.randn(rows, vocab_size).half()
    return min(timeit.repeat(lambda: scan_rows(logits, True), number=100)) / 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()

    figures = defaultdict(lambda: defaultdict(list))
    for round_number in range(args.rounds):
        for guards in ("on", "off")[:: -1 if round_number % 2 else 1]:
            options = ("--dtype", "float16", "--guards", guards, *flags)
            with Server(args.model, *options, fresh=True, show_log=False) as server:
                figures["start-up, s"][guards].append(server.startup_seconds)
                figures["peak memory, MiB"][guards].append(peak_memory(server))
                served_rate(server, 16, 4)
                figures["tokens/s, 16 grammars"][guards] += [
                    served_rate(server, 16, 48, **GRAMMAR) for _ in range(3)
                ]
                for clients in (1, 16):
                    figures[f"tokens/s, {clients} at once"][guards] += [
                        served_rate(server, clients, 48) for _ in range(3)
                    ]
    for name, runs in figures.items():
        on, off = (statistics.median(runs[guards]) for guards in ("on", "off"))
        spread = (max(runs["off"]) - min(runs["off"])) / off
        print(
            f"{name:<22} on {on:8.1f}  off {off:8.1f}  ratio {on / off:.3f}  "
            f"(runs with the guards off span {spread:.0%})"
        )
    vocab_size = AutoConfig.from_pretrained(args.model).get_text_config().vocab_size
    for clients in (1, 16):
        step = clients / statistics.median(
            figures[f"tokens/s, {clients} at once"]["on"]
        )
        scan = scan_seconds(clients, vocab_size)
        print(
            f"Scanning {clients} rows: {scan * 1e6:.0f} us, {scan / step:.2%} of a step"
        )


if __name__ == "__main__":
    main()
