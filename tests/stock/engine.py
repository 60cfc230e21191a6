"""Run as a program on a simulated card, it builds and loads one engine after another.

Each line that it reads has engine arguments, and each that it writes has the outcome.
It imports nothing of ours, so vLLM alone decides whether the plugins load.
"""

import contextlib
import gc
import importlib.metadata
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import tests.support.cards.machine  # noqa: F401
from tests.stock.device import install_flash_attention, on_the_host, unsimulated
from tests.support.cards.describe import flatten
from tests.support.ports import free_port
from tests.support.quick_start import start_quickly

_SECONDS = 60
_executors = []
"""Kept to the end, since an orderly shutdown would take longer than the loading."""


def main():
    start_quickly()
    install_flash_attention()
    # Each fork would take a third of its time for these.
    installed = importlib.metadata.entry_points()
    importlib.metadata.entry_points = lambda **match: installed.select(**match)
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    get_checkpoint_conversion_mapping("llama")
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        outcome = _in_a_fork(json.loads(line))
        _import_for_later(outcome.pop("modules", ()))
        print(json.dumps(outcome), file=replies, flush=True)


def _in_a_fork(arguments):
    """A worker's choices last as long as its process."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        gc.freeze()  # or each collection would walk all of vLLM
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=_run, args=(arguments, folder))
        child.start()
        child.join(_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # its own workers
        child.join()
        log = (folder / "log").read_text(errors="replace")
        if not (folder / "outcome").exists():
            return {"error": f"It ended with status {child.exitcode}.", "log": log}
        return json.loads((folder / "outcome").read_text()) | {"log": log}


def _run(arguments, folder):
    os.setpgrp()
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    # vLLM looks here for a weight cache's socket, and must find nobody else's.
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
    before = set(sys.modules)
    try:
        with on_the_host():
            outcome = _load(arguments)
    except Exception as error:  # noqa: BLE001 - it is the outcome
        traceback.print_exc()
        outcome = {"error": f"{type(error).__name__}: {error}"}
    outcome["modules"] = [name for name in sys.modules if name not in before]
    (folder / "outcome").write_text(json.dumps(outcome))
    os._exit(0)


def _import_for_later(modules):
    """Importing would take most of each fork's time."""
    for name in modules:
        with contextlib.suppress(Exception):  # the next fork imports it itself
            importlib.import_module(name)


def _load(arguments):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.executor import Executor, UniProcExecutor

    save_to = arguments.pop("save_to", None)
    backend = arguments["distributed_executor_backend"]
    if backend == "external_launcher":
        _launch_as_torchrun_does()
    arguments["worker_extension_cls"] = f"{__spec__.name}.Facts"
    config = EngineArgs(**arguments).create_engine_config()
    settings = {k: re.sub(" at 0x[0-9a-f]+", "", v) for k, v in flatten(config).items()}
    settings["quant_config"] = config.quant_config and config.quant_config.get_name()
    # Ray's actors would not inherit the simulated card.
    kind = UniProcExecutor if backend == "ray" else Executor.get_class(config)
    executor = kind(config)
    _executors.append(executor)
    if save_to:
        executor.save_sharded_state(save_to)
    facts, is_whole = executor.collective_rpc("facts")[0]
    return {"facts": settings | facts, "is_whole": is_whole}


def _launch_as_torchrun_does():
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))


class Facts:
    """A worker extension."""

    def facts(self):
        return _facts_of(self), not unsimulated


def _facts_of(worker):
    """Each layer's kernel as vLLM names it, and what else decides how they sum."""
    from vllm.model_executor.layers.quantization.utils.humming import linear
    from vllm.model_inspection import collect_layer_backends

    matmul = torch.backends.cuda.matmul
    facts = {
        "cublas.float16": repr(matmul.allow_fp16_reduced_precision_reduction),
        "cublas.bfloat16": repr(matmul.allow_bf16_reduced_precision_reduction),
        "humming.batch_invariant": repr(linear.envs.VLLM_BATCH_INVARIANT),
    }
    runner = worker.model_runner
    draft = getattr(runner.speculator, "model", None)
    for role, model in (("target", runner.get_model()), ("draft", draft)):
        for layers in collect_layer_backends(model) if model else ():
            for name in layers.modules:
                method = getattr(model.get_submodule(name), "quant_method", None)
                inner = _linear_kernel_in(method) if layers.kind == "linear" else None
                facts[f"{layers.kind}.{role}.{name}"] = inner or layers.backend
    return facts


def _linear_kernel_in(method, depth=3):
    """Some methods wrap another, and vLLM then names the wrapper."""
    if type(method).__module__.startswith("vllm.model_executor.kernels.linear"):
        return type(method).__name__
    parts = getattr(method, "__dict__", {}).values() if depth else ()
    return next(filter(None, (_linear_kernel_in(p, depth - 1) for p in parts)), None)


if __name__ == "__main__":
    main()
