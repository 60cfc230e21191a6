"""Decode speed, start-up time and memory of `vllm serve` on the CPU, beside
Transformers' `generate` on the same cores. Run it with `make bench`."""

import argparse
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from tests.support.models import SMOLLM2
from tests.support.server import Server

PROMPT = "Story {}: once upon a time, in a town by the sea, there lived"


def served_rate(server, clients, num_tokens, **parameters):
    """Tokens a second for all clients together, from the first token to the last."""

    def arrival_times(client):
        options = {"stream": True, "ignore_eos": True} | parameters
        stream = server.request(PROMPT.format(client), num_tokens, **options)
        return [
            time.perf_counter() for chunk in stream for _ in chunk.choices[0].token_ids
        ]

    with ThreadPoolExecutor(clients) as pool:
        times = [t for each in pool.map(arrival_times, range(clients)) for t in each]
    return (len(times) - clients) / (max(times) - min(times))


class Stopwatch:
    """A Transformers streamer, which is handed the prompt and then each token."""

    def __init__(self):
        self.times = []

    def put(self, _tokens):
        self.times.append(time.perf_counter())

    def end(self):
        del self.times[0]


def transformers_rates(name, dtype, num_tokens, repeats):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    inputs = AutoTokenizer.from_pretrained(name)(PROMPT.format(0), return_tensors="pt")
    rates = []
    for length in [4] + [num_tokens] * repeats:
        watch = Stopwatch()
        model.generate(
            **inputs,
            do_sample=False,
            min_new_tokens=length,
            max_new_tokens=length,
            streamer=watch,
        )
        rates.append((length - 1) / (watch.times[-1] - watch.times[0]))
    return rates[1:]


def resident_gib(server):
    parent = psutil.Process(server.process.pid)
    processes = [parent, *parent.children(recursive=True)]
    return sum(process.memory_info().rss for process in processes) / 2**30


def show(label, rates):
    median = statistics.median(rates)
    print(f"{label:<36}{median:7.1f} tokens/s  ({min(rates):.1f} to {max(rates):.1f})")
    return median


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=3)
    args, serve_flags = parser.parse_known_args()

    with Server(args.model, *serve_flags, fresh=True, show_log=False) as server:
        served_rate(server, 2, 4)
        rates = {
            clients: [
                served_rate(server, clients, args.tokens) for _ in range(args.repeats)
            ]
            for clients in (1, 16)
        }
        cache = re.search(r"KV cache takes (\S+) GiB", server.log)[1]
        threads = torch.get_num_threads()
        print(f"Ready in {server.startup_seconds:.0f} s on {threads} threads.")
        print(
            f"Resident: {resident_gib(server):.2f} GiB in all processes, including the "
            f"part in use of a {cache} GiB KV cache."
        )
    one, sixteen = (show(f"vllm serve, {n} at a time", rates[n]) for n in (1, 16))
    baseline = max(
        show(
            f"Transformers, {dtype}",
            transformers_rates(args.model, dtype, args.tokens, args.repeats),
        )
        for dtype in ("float32", "bfloat16")
    )
    print(
        f"Against the faster Transformers run: {one / baseline:.2f}x at 1 client, "
        f"{sixteen / baseline:.2f}x at 16."
    )


if __name__ == "__main__":
    main()
