"""How many planted faults the audit's watch catches, and how many healthy requests it
verifies or fails."""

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
CLIENTS, TOKENS = 16, 48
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


def traffic(count, templates, temperatures, seed):
    chance = random.Random(seed)
    for number in range(count):
        prompt = chat(chance.choice(templates).format(chance.choice(TOPICS)))
        yield prompt, {"temperature": chance.choice(temperatures), "seed": number}


def send(server, requests):
    with ThreadPoolExecutor(CLIENTS) as pool:
        replies = [pool.submit(ask, server, p, TOKENS, **more) for p, more in requests]
    return [reply.result() for reply in replies]


def healthy(server, name, requests):
    before, started = server.metric("vllm:guard_verified_requests_total"), time.time()
    replies = send(server, requests)
    verified = server.metric("vllm:guard_verified_requests_total") - before
    failed = sum(reply.error is not None for reply in replies)
    rate = sum(len(reply.tokens) for reply in replies) / (time.time() - started)
    print(
        f"  {name}: {len(replies)} sent, {verified:.0f} verified, {failed} failed; "
        f"{rate:.0f} tokens/s",
        flush=True,
    )


def planted(server, count):
    ask(server, chat(f"{PROSE} Retell that."), 8, ("donor", 4), ignore_eos=True)
    chance, requests = random.Random(0), []
    for number, (prompt, more) in enumerate(traffic(count, ORDINARY, (0, 0.7), 2)):
        spoil = KINDS[number % len(KINDS)], chance.randrange(12)
        more |= {"spoil": spoil, "stream": number % 2 == 0, "ignore_eos": True}
        requests.append((prompt, more))
    caught, longest = Counter(), 0
    for (_, more), reply in zip(requests, send(server, requests), strict=True):
        kind, after = more["spoil"]
        if reply.error:
            caught[kind] += 1
            longest = max(longest, len(reply.tokens) - after - 1)
    for kind in KINDS:
        print(f"  {kind}: {caught[kind]} of {count // len(KINDS)} caught")
    print(f"  A stream that was caught carried at most {longest} wrong tokens.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--healthy", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=250)
    args, flags = parser.parse_known_args()
    for name in args.models:
        model, dtype, share = MODELS[name]
        with tempfile.TemporaryDirectory() as folder:
            if model is None:
                source, scheme = plain_smollm2(Path(folder)), Scheme("awq", 4, 64)
                model, _ = write_quantized(source, Path(folder), scheme)
            options = {"env": {"VLLM_LOGGING_LEVEL": "DEBUG"}, "show_log": False}
            with Server(model, *FLAGS, f"--dtype={dtype}", *flags, **options) as server:
                print(f"{name} in {dtype}")
                count = round(args.healthy * share)
                odd = count // 4
                healthy(server, "ordinary", traffic(count - odd, ORDINARY, (0, 0.7), 0))
                healthy(server, "odd", traffic(odd, ORDINARY + ODD, (0, 1, 1.5, 2), 1))
                gaps = re.findall(r"Verified: gap ([\d.]+),", server.log)
                print(f"  The largest healthy gap: {max(map(float, gaps), default=0)}")
                if name == "smollm2" and args.faults:
                    planted(server, args.faults)


if __name__ == "__main__":
    main()
