"""What all the guards together cost a healthy float16 model."""

import argparse
import re
import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks import load, models, watch
from benchmarks.report import Comparison, take_turns
from tests.support.models import SMOLLM2
from tests.support.server import Server

# Never satisfied, so that every stream is equally long with the runaway guard watching.
GRAMMAR = {"ignore_eos": False, "structured_outputs": {"regex": "([a-z]+ )+\\x01"}}
_LOADS = {"1 at once": (1, {}), "16 at once": (16, {}), "16 grammars": (16, GRAMMAR)}
_CHATS_TO_LEARN_FROM, _CHATS_IN_A_ROUND, _CHAT_TOKENS = 200, 200, 48


def peak_memory(server):
    """The highest resident size of any of its workers, in MiB."""
    processes = psutil.Process(server.process.pid).children(recursive=True)
    statuses = [Path(f"/proc/{p.pid}/status").read_text() for p in processes]
    return max(int(re.search(r"VmHWM:\s*(\d+)", s)[1]) for s in statuses) / 1024


def guards(args, model=SMOLLM2, flags=()):
    serve = partial(
        Server, model, "--dtype", "float16", *flags, fresh=True, show_log=False
    )
    timer = ("--worker-extension-cls", "benchmarks.guard_timer.GuardTimer")
    with serve(*timer, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        yield from _ordinary_chats(server, args.rounds)
        for name, (clients, parameters) in _LOADS.items():
            load.seconds(server.url, clients, 16, 4, **parameters)
            _seconds(server, "guard")
            whole, without = [], []
            for _ in range(args.rounds):
                whole.append(load.seconds(server.url, clients, 16, 96, **parameters))
                without.append(whole[-1] - _seconds(server, "guard"))
            name = f"Guards on / less their own time, {name}"
            yield Comparison(name, "s", whole, without, 0.99, less_is_better=True)

    def start(mode):
        with serve("--guards", mode) as server:
            return server.startup_seconds, peak_memory(server)

    runs = take_turns(partial(start, "on"), partial(start, "off"), -(-args.rounds // 2))
    for index, (name, unit) in enumerate((("start-up", "s"), ("peak memory", "MiB"))):
        figures = ([run[index] for run in side] for side in runs)
        yield Comparison(
            f"Guards on / off, {name}", unit, *figures, 0.91, less_is_better=True
        )


def preflight(args):
    def start(model, flag):
        with Server(model, flag, fresh=True, show_log=False) as server:
            return server.startup_seconds

    files = {"135M": SMOLLM2, "1B AWQ": models.large_awq(args.folder)}
    for name, model in files.items():
        on, off = (partial(start, model, f) for f in ("--preflight", "--no-preflight"))
        on()  # fills the caches
        times = take_turns(on, off, -(-args.rounds // 2))
        name = f"Preflight on / off, start-up of {name}"
        yield Comparison(name, "s", *times, 0.91, less_is_better=True)


def _ordinary_chats(server, rounds):
    """All in one figure, since a round has too few suspects for a median."""
    watch.send(server, watch.traffic("first", _CHATS_TO_LEARN_FROM, _CHAT_TOKENS))
    _seconds(server, "guard"), _seconds(server, "audit")
    started = time.perf_counter()
    watch.send(server, watch.traffic("next", rounds * _CHATS_IN_A_ROUND, _CHAT_TOKENS))
    whole = time.perf_counter() - started
    own, audit = _seconds(server, "guard"), _seconds(server, "audit")
    for name, ours, goal in (
        ("their own time", own, 0.99),
        ("the audit's requests", audit, 0.995),
        ("both", own + audit, 0.985),
    ):
        name = f"Guards on / less {name}, chats"
        yield Comparison(name, "s", [whole], [whole - ours], goal, less_is_better=True)


def _seconds(server, whose):
    return float(server.call_workers(f"{whose}_seconds", timeout=60)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    for comparison in guards(args, args.model, flags):
        print(comparison, flush=True)


if __name__ == "__main__":
    main()
