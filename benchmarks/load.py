"""A load for any OpenAI-style server.

It shares the cores with the server, so it does as little as it can. `vllm bench serve`
and the `openai` client parse every token as it arrives; this waits for the end.
"""

import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPConnection
from urllib.parse import urlsplit

from tests.support.commands import run

_random = random.Random(0)


@dataclass(frozen=True)
class Stream:
    sent: float
    last: float


def stream(url, prompt_tokens, num_tokens, **parameters):
    """One greedy completion of a new random prompt, which no cache can hold."""
    body = {
        "prompt": _random.choices(range(200, 20_000), k=prompt_tokens),
        "max_tokens": num_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    } | parameters
    connection = HTTPConnection(urlsplit(url).netloc, timeout=600)
    sent, headers = time.perf_counter(), {"Content-Type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps(body), headers)
    with connection.getresponse() as reply:
        text = reply.read().decode()
        last = time.perf_counter()
    connection.close()
    events = [json.loads(e[6:]) for e in text.split("\n\n") if e.startswith("data: {")]
    usage = (events[-1].get("usage") if events else None) or {}
    if usage.get("completion_tokens") != num_tokens:
        raise RuntimeError(f"{url} did not give {num_tokens} tokens: {text[-500:]}")
    return Stream(sent, last)


def streams(url, clients, prompt_tokens, num_tokens, **parameters):
    def one(_):
        return stream(url, prompt_tokens, num_tokens, **parameters)

    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(one, range(clients)))


def seconds(url, clients, prompt_tokens, num_tokens, **parameters):
    """From the first request to the last token."""
    done = streams(url, clients, prompt_tokens, num_tokens, **parameters)
    return max(s.last for s in done) - min(s.sent for s in done)


def output_rate(url, clients, num_tokens=128, **parameters):
    """Output tokens a second for all clients together, after prompts of 16 tokens."""
    return clients * num_tokens / seconds(url, clients, 16, num_tokens, **parameters)


def settle(url, **parameters):
    """A new server verifies most random prompts, until it knows their usual level."""
    streams(url, 16, 16, 32, **parameters)


def vllm_bench_rate(url, clients, model):
    """As `output_rate`, by vLLM's own client."""
    settings = {
        "base-url": url,
        "model": model,
        "dataset-name": "random",
        "random-input-len": 16,
        "random-output-len": 128,
        "num-prompts": 2 * clients,
        "max-concurrency": clients,
        "temperature": 0,
        "seed": _random.randrange(1 << 30),
    }
    flags = (f"--{name}={value}" for name, value in settings.items())
    done = run("vllm", "bench", "serve", "--ignore-eos", *flags, VLLM_NO_USAGE_STATS=1)
    if not re.search(r"Failed requests: +0\b", done.stdout):
        raise RuntimeError(f"vllm bench serve failed: {done.stdout}{done.stderr}")
    return float(re.search(r"Output token throughput .*: +(\S+)", done.stdout)[1])


def time_to_first_token(url, prompt_tokens):
    return seconds(url, 1, prompt_tokens, 1)
