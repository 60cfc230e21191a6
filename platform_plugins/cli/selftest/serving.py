"""Starts the real server on small models, and holds its answers against float32."""

import re
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from platform_plugins.checks import agreement
from platform_plugins.checks.asks import Answer, Check, Generate, Tokens
from platform_plugins.checks.prompts import shuffled
from platform_plugins.cli.endpoint import CannotTell, Failed
from platform_plugins.cli.local_server import DidNotStart, LocalServer, serving
from platform_plugins.cli.selftest import models

_WORDS = tuple(range(1, 94))
_PROMPTS = [shuffled(_WORDS, length, 0) for length in (5, 70, 300)]
_FAULT = ["--worker-extension-cls", f"{__package__}.fault.PassingFault"]
_CAVEAT = (
    "Those speeds are of a toy model, in one short run. They overstate what the guards "
    "cost a real one, and vary with the machine's load."
)
_LOGGED = r"\] (Using \S+ for .*|The chip is .*|The audit .*|vllm-platform-plugins .*)"


@dataclass(frozen=True)
class _Case:
    write: Callable[[Any, Path], Path]
    tolerance: float = 0.02
    """In nats a token. Unrelated numbers would be about 1 apart."""
    last_prompt: Tokens = (10, 20, 30)
    logs: str = "The audit passes"


_CASES = {
    "healthy": _Case(models.healthy),
    "overflowing": _Case(models.overflowing, logs="Headroom rescales"),
    "overflowing on a rare token": _Case(
        models.rarely_overflowing,
        last_prompt=(10, 20, models.RARE_TOKEN, 30),
        logs="Recovery traces",
    ),
    "AWQ": _Case(models.awq),
    "GGUF": _Case(models.gguf_file, tolerance=0.1),  # which runs in bfloat16
}


class _Wrong(Exception):
    pass


def prove(only: str) -> dict[str, Any]:
    started, results, speeds = time.monotonic(), list[dict[str, Any]](), {}
    disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="vllm-platform-") as root:
        for index, (name, case) in enumerate(_CASES.items()):
            if only.lower() not in name.lower():
                continue
            (folder := Path(root, str(index))).mkdir()
            model = models.new_model()
            path = str(case.write(model, folder))
            flags = _FAULT if name == "healthy" else []
            with (
                _noting(name, results) as result,
                _timed([path, *flags], result) as server,
            ):
                result["log"] = list(map(_public, re.findall(_LOGGED, server.log)))
                _compare(server, model, case, result)
                if flags:
                    speeds["guards on"] = _rates(server)
                    with _noting("an injected NaN", results) as result:
                        server.call_workers("spoil_step", "3")
                        spoilt = _Case(case.write, logs="Recovery recomputes")
                        _compare(server, model, spoilt, result)
            if "guards on" in speeds and flags:
                with (
                    _noting("healthy, with the guards off", results) as result,
                    _timed([path, "--guards=off"], result) as server,
                ):
                    speeds["guards off"] = _rates(server)
    for name, rates in speeds.items():
        print(f"Tokens a second, {name}: {rates}")
    if speeds:
        print(_CAVEAT)
    passed = bool(results) and all(result["passed"] for result in results)
    seconds = round(time.monotonic() - started)
    verdict = "passes" if passed else "FAILS" if results else f"has no model {only!r}"
    print(f"\nThe selftest {verdict}, in {seconds} s.")
    return {
        "passed": passed,
        "seconds": seconds,
        "results": results,
        "tokens_per_second": speeds,
    }


@contextmanager
def _noting(name: str, results: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    print(f"{name} ...", flush=True)
    results.append(result := dict[str, Any](case=name, passed=False))
    try:
        yield result
    except (CannotTell, DidNotStart, Failed, _Wrong) as error:
        result["error"] = _public(str(error))
        print(f"  {name}: FAILED. {error}", flush=True)
    else:
        result["passed"] = True
        gap = f", {result['gap']} nats a token from float32" if "gap" in result else ""
        print(f"  {name}: passed{gap}", flush=True)


@contextmanager
def _timed(arguments: list[str], result: dict[str, Any]) -> Iterator[LocalServer]:
    started = time.monotonic()
    with serving(arguments) as server:
        result["startup_seconds"] = round(time.monotonic() - started, 1)
        yield server


def _together(prompts: list[Tokens], count: int) -> Check[list[Answer]]:
    return (yield [Generate(prompt, count) for prompt in prompts])


def _compare(server: LocalServer, model: Any, case: _Case, result: Any) -> None:
    if swaps := server.kernel_swaps():
        raise _Wrong(f"A kernel that serves by default is wrong. {swaps[0]}")
    if found := re.search(r"(\S+ is wrong on this device .*?\))", server.log):
        raise _Wrong(f"A kernel that serves by default is wrong: {found[1]}.")
    prompts, gaps = [*_PROMPTS, case.last_prompt], []
    for prompt, answer in zip(prompts, server.run(_together(prompts, 24)), strict=True):
        if failure := agreement.why_unsound(answer):
            raise _Wrong(failure)
        ids = torch.tensor([prompt + answer.tokens])
        rows = model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        expected = rows.gather(1, ids[0, len(prompt) :, None])[:, 0]
        gaps.append((expected - torch.tensor(answer.logprobs)).abs().mean().item())
        gaps.append((rows.amax(1) - expected).mean().item())
    result["gap"] = round(max(gaps), 5)
    if max(gaps) > case.tolerance:
        raise _Wrong(f"It is {max(gaps):.3f} nats a token from float32.")
    standard = agreement.Standard(floor=0.25)
    trials = agreement.repeated(partial(_trial, standard))
    if (trial := agreement.first(server.run(trials))).symptom:
        raise _Wrong(str(trial))
    if case.logs not in server.log:
        raise _Wrong(f"Its answers are right, but its log lacks {case.logs!r}.")


def _trial(standard: agreement.Standard, number: int) -> Check[agreement.Trial]:
    return agreement.trial([shuffled(_WORDS, 266, number)], standard)


def _rates(server: LocalServer, tokens: int = 128) -> dict[str, int]:
    """The best of five rounds. So small a model shows the guards at their dearest."""
    rates = {}
    for clients in (1, 16):
        prompts, seconds = [list(_PROMPTS[0])] * clients, []
        for _ in range(5):
            started = time.perf_counter()
            server.post(
                "completions", prompt=prompts, max_tokens=tokens, ignore_eos=True
            )
            seconds.append(time.perf_counter() - started)
        rates[f"{clients} at once"] = round(clients * tokens / min(seconds))
    return rates


def _public(text: str) -> str:
    """Without folders, addresses or the machine's name."""
    text = text.replace(sys.prefix, "/")
    text = re.sub(r"(?<![\w.])/(?!v1/)(?:[^\s/:'\"]*/)+", ".../", text)
    text = re.sub(r"\b\d{1,3}(\.\d{1,3}){3}\b", "ADDRESS", text)
    return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "HOST", text)
