"""The Python API, in a new process as a user's script would be."""

import json
import re

import pytest

from tests.support.commands import run
from tests.support.models import DISTILGPT2, TRAP_TOKEN

SCRIPT = """
import gc, json, sys
from vllm import LLM, SamplingParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

class Theirs(AsyncScheduler):
    def add_request(self, request):
        print("their scheduler got", request.request_id)
        super().add_request(request)

for sentinel in (False, True):
    options = {"sentinel": sentinel, "headroom": False}
    llm = LLM(
        sys.argv[1],
        dtype="float16",
        scheduler_cls=Theirs,
        additional_config={"platform_plugins": options},
    )
    prompts = [{"prompt_token_ids": [int(sys.argv[2])]}, "healthy"]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=3))
    answers = [o.outputs[0] for o in outputs]
    results = [[a.token_ids, a.finish_reason, a.stop_reason] for a in answers]
    print("RESULT", json.dumps(results))
    del llm
    gc.collect()
"""


@pytest.mark.full
def test_options_guards_and_a_custom_scheduler(checkpoints):
    arguments = ["-c", SCRIPT, checkpoints.trapped(), TRAP_TOKEN]
    result = run("python", *arguments, VLLM_ENABLE_V1_MULTIPROCESSING=0)
    assert result.returncode == 0, result.stderr
    names = re.findall("their scheduler got (?!audit-)(.*)", result.stdout)
    # Preflight sends its prompt only where the sentinel can judge it.
    assert sum(name.startswith("preflight-") for name in names) == 1
    assert len(names) == 5
    lines = [line for line in result.stdout.splitlines() if line.startswith("RESULT")]
    (garbage, healthy), (failed, neighbour) = (json.loads(line[7:]) for line in lines)
    assert garbage[:2] == [[0, 0, 0], "length"]
    assert failed[:2] == [[], "error"]
    assert "NaN" in failed[2]
    assert neighbour == healthy


AFTER_OPENMP = """
import sys, torch
from vllm import LLM, SamplingParams

torch.randn(1 << 20).exp()
llm = LLM(sys.argv[1], tensor_parallel_size=int(sys.argv[2]))
print(llm.generate("The capital of France is", SamplingParams(temperature=0)))
"""


@pytest.mark.full
@pytest.mark.parametrize("workers", [1, 2])
def test_the_engine_is_forked_from_a_script_that_has_used_openmp(workers):
    result = run("python", "-c", AFTER_OPENMP, DISTILGPT2, workers, OMP_NUM_THREADS=2)
    assert result.returncode == 0, result.stderr
    assert "the capital of the French Republic" in result.stdout
