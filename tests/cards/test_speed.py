"""What can be known of speed with no card: counts, and that the benchmark runs."""

from collections import Counter
from functools import partial

import pytest

from tests.support import cards
from tests.support.commands import run
from tests.support.server import PROBE, Server

pytestmark = pytest.mark.full
SAMPLED = {"temperature": 0.8, "seed": 0}


def test_the_guards_add_a_scan_and_a_copy_and_no_wait(checkpoints):
    def steps(env):
        with Server(checkpoints.tiny("llama"), *PROBE, card="h100", env=env) as server:
            for parameters in ({}, SAMPLED):
                server.probe("start_counting_gpu_work")
                server.complete([5, 6, 7], 5, ignore_eos=True, **parameters)
                yield Counter(server.probe("stop_counting_gpu_work")[0][3])

    ours, stock = list(steps({})), list(steps({"VLLM_PLATFORM_HARDWARE": "none"}))
    assert all(step["graph"] == 1 for step in ours + stock)
    assert ours[0] - stock[0] == ours[1] - stock[1] == {"scan": 1, "queued": 1}


def test_the_benchmarks_servers(checkpoints, monkeypatch):
    from benchmarks import gpu

    monkeypatch.setattr(gpu, "NUM_TOKENS", 2)
    monkeypatch.setattr(gpu, "LOADS", {"two": (2, SAMPLED | {"prompt": [5, 6, 7]})})
    serve = partial(Server, checkpoints.tiny("llama"), card="h100")
    (comparison,) = gpu.serving(serve, rounds=1)
    assert comparison.ratio > 0


_SMALL_KERNELS = """
import tests.support.cards.machine
import torch
from benchmarks import attention, gpu, quantized_gemm

for module in (attention, quantized_gemm):
    module.DEVICE, module.ROTATED_BYTES = torch.device("cpu"), 1
quantized_gemm.LAYERS = {"small": (128, 256)}
attention.SHAPES = [attention.decode(1, 512, 2, 1, 64)]
print(*gpu.matmuls(), *gpu.small_attention(), sep="\\n")
"""


@pytest.mark.serverless
def test_the_benchmarks_kernels():
    """It checks each kernel's result before it times it."""
    card = {"SIMULATED_CARD": "h100", **cards.ENVIRONMENT}
    done = run("python", "-c", _SMALL_KERNELS, **card)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(" goal ") == 10, done.stdout
