"""Mixed requests from many clients, on a device that keeps making faults."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.soak.clients import WEIGHTS
from tests.support.oracle import assert_greedy
from tests.support.server import PROBE, Server

WARM_UP_SHARE = 0.2
MAX_MEMORY_GROWTH = 0.05
# So small a cache is reused many times over, and makes requests preempt each other.
FLAGS = ("--dtype", "float16", "--max-num-batched-tokens", 256, "--max-num-seqs", 32)
FLAGS += ("--block-size", 16, "--num-gpu-blocks-override", 300, *PROBE)
FLAGS += ("--enable-prompt-embeds",)


def soak(model, num_requests, num_clients, seed):
    """Raises at the first thing that is wrong. Returns figures to show."""
    kinds = random.Random(seed).choices(list(WEIGHTS), WEIGHTS.values(), k=num_requests)

    def send(number):
        return kinds[number](server, random.Random(f"{seed}/{number}"))

    with Server(model, *FLAGS) as server, ThreadPoolExecutor(num_clients) as pool:
        server.cap_memory()
        started, warm = time.monotonic(), int(WARM_UP_SHARE * num_requests)
        # As the load drains, the last request would get every strike, and recovery
        # takes four in quick succession for a lasting fault.
        server.probe(
            "strike_at_random", seed=seed, count=10**9, rate=0.3, most_for_one=3
        )
        answers = list(pool.map(send, range(warm)))
        before = _resident_mib(server)
        answers += pool.map(send, range(warm, num_requests))
        after, seconds = _resident_mib(server), time.monotonic() - started

        _wait_until_idle(server)
        server.reset_prefix_cache()
        assert "Successfully reset prefix cache" in server.log, "a block is still held"
        assert server.healthy()
        assert server.metric("vllm:guard_failed_requests_total", cause="nan") == 0
        assert server.metric("vllm:guard_audit_disagreements_total") == 0
        assert after <= before * (1 + MAX_MEMORY_GROWTH), f"{before} MiB became {after}"
        (strikes,) = server.probe("count_strikes")
        recomputations = server.metric("vllm:guard_recomputations_total")

    greedy = [answer for answer in answers if answer is not None]
    for answer in greedy:
        assert_greedy(model, answer, "float16")
    return {
        "seconds": round(seconds),
        "requests": dict(Counter(kind.__name__ for kind in kinds)),
        "answers equal to Transformers'": len(greedy),
        "faults": sum(strikes.values()),
        "recomputations": int(recomputations),
        "MiB after warm-up": before,
        "MiB at the end": after,
    }


def _resident_mib(server):
    parent = psutil.Process(server.process.pid)
    processes = [parent, *parent.children(recursive=True)]
    return sum(process.memory_info().rss for process in processes) >> 20


def _wait_until_idle(server):
    """Cancellations reach the engine a little after their clients have left."""
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    deadline = time.monotonic() + 30
    while busy := [name for name in gauges if server.metric(f"vllm:{name}")]:
        assert time.monotonic() < deadline, f"{busy} never came back to zero"
        time.sleep(0.2)
