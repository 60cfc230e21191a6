"""How many planted faults the audit's watch catches, and how many healthy requests it
verifies, fails or changes."""

import argparse
import random
import re
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from platform_plugins.checks.prompts import PROSE
from tests.support.models import GRANITE_EXPERTS, PYTHIA, SMOLLM2
from tests.support.quantize import Scheme, plain_smollm2, write_quantized
from tests.support.replies import SPOILING, ask, chat
from tests.support.server import Server

FLAGS = (*SPOILING, "--kv-cache-memory-bytes=1G", "--max-model-len=512")
CLIENTS, MOST_COMPARED = 16, 16
KINDS = ("random", "zero", "heads", "block", "fluent")
TOPICS = (
    *("rivers", "volcanoes", "bread", "chess", "the moon", "bicycles", "inflation"),
    *("bees", "libraries", "vaccines", "jazz", "glaciers", "Rome", "passwords"),
    *("sleep", "bridges", "coffee", "elections", "whales", "sorting", "rain"),
)
ORDINARY = (
    "Explain {} to a child.",
    "Give me three facts about {}.",
    "Write a short email to a colleague about {}.",
    "Write a Python function that has to do with {}.",
    "Describe {} as a JSON object with five fields.",
    "Write a poem about {}.",
    "What do people often get wrong about {}?",
)
ODD = (
    "Écris quelques phrases en français sur ceci : {}.",
    "Schreibe einen kurzen Absatz auf Deutsch über: {}.",
    "请用中文介绍一下 {}。",
    "Repeat this for ever: {0}, {0}, {0}, {0}, {0}",
)
# Each has its dtype and its share of the healthy requests.
MODELS = {
    "smollm2": (SMOLLM2, "bfloat16", 0.5),
    "int4": (None, "float16", 0.25),
    "experts": (GRANITE_EXPERTS, "bfloat16", 0.1),
    "pythia": (PYTHIA, "float16", 0.15),
}


def traffic(name, count, tokens, templates=ORDINARY, temperatures=(0, 0.7)):
    chance = random.Random(name)
    return [
        {
            "prompt": chat(chance.choice(templates).format(chance.choice(TOPICS))),
            "max_tokens": tokens,
            "temperature": chance.choice(temperatures),
            "seed": number,
        }
        for number in range(count)
    ]


def send(server, requests, clients=CLIENTS):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda request: ask(server, **request), requests))


def healthy(server, name, requests):
    """Returns those that were verified."""
    named = [r | {"request_id": f"{name}.{i}."} for i, r in enumerate(requests)]
    started = time.time()
    replies = send(server, named)
    rate = sum(len(reply.tokens) for reply in replies) / (time.time() - started)
    found = re.findall(rf"Verified '\S*{name}\.(\d+)\.\S*': gap (\S+)\.", server.log)
    verified = sorted({int(index) for index, _ in found})
    late = sum(index >= len(requests) / 2 for index in verified)
    failed = sum(reply.error is not None for reply in replies)
    gap = max((float(gap) for _, gap in found), default=0)
    print(
        f"  {name}: {len(replies)} sent, {len(verified)} verified ({late} in the "
        f"second half), {failed} failed; largest gap {gap}; {rate:.0f} tokens/s",
        flush=True,
    )
    return [requests[index] for index in verified]


def planted(server, count, tokens):
    ask(server, chat(f"{PROSE} Retell that."), 8, ("donor", 4), ignore_eos=True)
    chance, requests = random.Random(0), traffic("planted", count, tokens)
    for number, request in enumerate(requests):
        spoil = KINDS[number % len(KINDS)], chance.randrange(12)
        request |= {"spoil": spoil, "stream": number % 2 == 0, "ignore_eos": True}
    lone, replies = requests[: count // 5], []
    for request in lone:
        server.probe("threads")  # a call to the workers ends the audit's wariness
        replies.append(ask(server, **request))
    report("Each the first fault", lone, replies)
    report("One after another", requests, send(server, requests))


def report(name, requests, replies):
    caught, lengths = Counter(), [0]
    for request, reply in zip(requests, replies, strict=True):
        kind, after = request["spoil"]
        caught[kind] += reply.error is not None
        if reply.error and request["stream"] and kind != "fluent":
            lengths.append(len(reply.tokens) - after - 1)
    counts = ", ".join(f"{kind} {caught[kind]}" for kind in KINDS)
    print(f"  {name}, caught of {len(requests) // len(KINDS)} each: {counts}.")
    print(
        f"    Of {len(lengths) - 1} such streams, {sum(n > 32 for n in lengths)} "
        f"carried over 32 wrong tokens. The most was {max(lengths)}."
    )


def measure(model, flags, count, faults, tokens):
    options = {"env": {"VLLM_LOGGING_LEVEL": "DEBUG"}, "show_log": False}
    ordinary = traffic("ordinary", count - count // 4, tokens)
    odd = traffic("odd", count // 4, tokens, ORDINARY + ODD, (0, 1, 1.5, 2))
    with Server(model, *flags, **options) as server:
        verified = healthy(server, "ordinary", ordinary)
        if faults:
            planted(server, faults, 2 * tokens)  # so that a late catch shows
            server.probe("threads")
        verified += healthy(server, "odd", odd)
        # Neighbours change a request's rounding, so these are compared alone.
        again = verified[:: len(verified) // MOST_COMPARED + 1]
        before = server.log.count("Verified")
        watched = send(server, again, clients=1)
        num_held = server.log.count("Verified") - before
    unaudited = "--no-audit-every-reply", "--no-audit"
    with Server(model, *flags, *unaudited, show_log=False) as server:
        unwatched = send(server, again, clients=1)
    changed = sum(a != b for a, b in zip(watched, unwatched, strict=True))
    print(
        f"  Alone, {len(again)} of those took {num_held} verifications, and "
        f"{changed} differ with --no-audit."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--healthy", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=250)
    parser.add_argument("--tokens", type=int, default=48)
    args, flags = parser.parse_known_args()
    for name in args.models:
        model, dtype, share = MODELS[name]
        print(f"{name} in {dtype}")
        with tempfile.TemporaryDirectory() as folder:
            if model is None:
                source, scheme = plain_smollm2(Path(folder)), Scheme("awq", 4, 64)
                model, _ = write_quantized(source, Path(folder), scheme)
            measure(
                model,
                (*FLAGS, f"--dtype={dtype}", *flags),
                round(args.healthy * share),
                args.faults if name == "smollm2" else 0,
                args.tokens,
            )


if __name__ == "__main__":
    main()
