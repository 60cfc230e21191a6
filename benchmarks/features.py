"""Each feature through its own interface, on a small input and one ten times as large.

Each function yields `Comparison`s of seconds.
"""

import base64
import io
import json
import random
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from PIL import Image

from benchmarks import load, models
from benchmarks.comparisons import serve
from benchmarks.report import Comparison, take_turns
from platform_plugins.checks.prompts import PROSE
from tests.support import overflows
from tests.support.commands import run
from tests.support.models import MINILM, SMOLLM2, SMOLVLM

_random = random.Random(0)
_FAULT = (
    "--worker-extension-cls",
    "platform_plugins.cli.selftest.fault.PassingFault",
)


def adapters(args):
    """One vLLM at a time, so these do not take turns."""

    def times_of(*flags, **parameters):
        with serve(SMOLLM2, *flags) as server:
            load.settle(server.url, **parameters)
            answer = partial(load.seconds, server.url, **parameters)
            for clients in (1, 10):
                answer(clients, 16, 16)
                yield [answer(clients, 16, 32) for _ in range(args.rounds)]

    with tempfile.TemporaryDirectory() as folder:
        adapter, _ = overflows.lora(SMOLLM2, Path(folder))
        flags = "--enable-lora", f"--lora-modules=tuned={adapter}"
        ours = list(times_of(*flags, model="tuned"))
    for clients, *times in zip((1, 10), ours, list(times_of()), strict=True):
        yield _times(f"LoRA / none, {clients} at once", times, 0.8)


def images(args):
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        SMOLVLM, dtype=torch.float32
    )

    one_tile = {"do_image_splitting": False}

    def ours(count):
        parts = [
            {"type": "image_url", "image_url": {"url": _url(_picture())}}
            for _ in range(count)
        ]
        reply = server.post(
            "/v1/chat/completions", messages=_about(parts), max_tokens=1
        )
        assert reply.ok, reply.text

    def peer(count):
        chat = _about([{"type": "image"}] * count)
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        pictures = [_picture() for _ in range(count)]
        inputs = processor(pictures, text, return_tensors="pt", **one_tile)
        model.generate(**inputs, max_new_tokens=1)

    flags = "--max-model-len=2048", "--mm-processor-kwargs", json.dumps(one_tile)
    with serve(SMOLVLM, *flags) as server:
        for n in (1, 10):
            times = _in_turns(partial(ours, n), partial(peer, n), args.rounds)
            yield _times(f"Images / Transformers, {n} in a chat", times, 1.0)


def text(args):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOLLM2, dtype=torch.float32
    )

    def read(length):
        ids = torch.randint(200, 20_000, (1, length))
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1)

    def under_a_new_grammar(num_fields):
        names = [f"field_{_random.randrange(10**6)}" for _ in range(num_fields)]
        fields = {name: {"type": "string"} for name in names}
        schema = {"type": "object", "properties": fields, "required": names}
        answer(16, 32, structured_outputs={"json": schema})

    def with_a_nan(length):
        server.call_workers("spoil_step", "4")
        answer(length, 8)

    with serve(SMOLLM2, *_FAULT, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        answer = partial(load.seconds, server.url, 1)
        load.settle(server.url)
        under_a_new_grammar(5)
        for n in (5, 50):
            calls = partial(under_a_new_grammar, n), partial(answer, 16, 32)
            name = f"A new grammar of {n} fields / none"
            yield _times(name, _in_turns(*calls, args.rounds), 0.8)
        for n in (300, 3000):
            calls = partial(answer, n, 1), partial(read, n)
            name = f"A prompt of {n} / Transformers"
            yield _times(name, _in_turns(*calls, args.rounds), 1.0)
        for n in (100, 1000):
            calls = partial(with_a_nan, n), partial(answer, n, 8)
            name = f"A recovery after a prompt of {n} / none"
            yield _times(name, _in_turns(*calls, args.rounds), 0.45)


def embeddings(args):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    model = transformers.AutoModel.from_pretrained(MINILM, dtype=torch.float32)

    def texts(count):
        return [" ".join(_random.choices(PROSE.split(), k=30)) for _ in range(count)]

    def ours(count):
        server.post("/v1/embeddings", input=texts(count)).raise_for_status()

    @torch.inference_mode()
    def peer(count):
        model(**tokenizer(texts(count), padding=True, return_tensors="pt"))

    with serve(MINILM) as server:
        ours(16), peer(16)
        for n in (16, 160):
            times = _in_turns(partial(ours, n), partial(peer, n), args.rounds)
            yield _times(f"{n} embeddings / Transformers", times, 1.0)


def loading_and_doctor(args):
    """Each is beside the rest of its server's start-up."""
    folder = args.folder
    files = {
        "135M": SMOLLM2,
        "135M AWQ": models.smollm2_integers(folder, "awq"),
        "135M GPTQ": models.smollm2_integers(folder, "gptq"),
        "135M FP8": models.smollm2_floats(folder, "FP8_DYNAMIC"),
        "135M Q4_0": models.smollm2_gguf(folder),
        "1B AWQ": models.large_awq(folder),
        "1B Q4_K_M": models.random_q4_k_m(folder),
    }
    for name, model in files.items():
        with serve(model) as server:
            taken = re.search(r"loading took (\S+) GiB.* (\S+) seconds", server.log)
            loading = float(taken[2])
            rest = server.startup_seconds - loading
            title = f"Loading {name} into {taken[1]} GiB / the rest"
            yield _times(title, ([loading], [rest]), 2.0)
            if "Q4" in name:
                doctor = _seconds(partial(_doctor, server.url))
                yield _times(f"doctor on {name} / the same", ([doctor], [rest]), 1.0)


GROUPS = (adapters, images, text, embeddings, loading_and_doctor)


def _doctor(url):
    result = run("vllm-platform", "doctor", url)
    assert result.returncode == 0, result.stdout + result.stderr


def _picture():
    """New each time, so that no cache holds it."""
    noise = Image.frombytes("RGB", (32, 32), _random.randbytes(3 * 32 * 32))
    return noise.resize((512, 512))


def _url(picture):
    picture.save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _about(images):
    return [{"role": "user", "content": [*images, {"type": "text", "text": "What?"}]}]


def _seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _in_turns(ours, peer, rounds):
    return take_turns(partial(_seconds, ours), partial(_seconds, peer), rounds)


def _times(name, times, goal):
    return Comparison(name, "s", *times, goal, less_is_better=True)
