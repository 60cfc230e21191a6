"""One rank of a torchrun job, which writes down its steps and its answers.

Rank 1's clock runs a thousand times as fast as rank 0's.
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.scheduler import Scheduler

from tests.support.models import TRAP_TOKEN, random_prompt


def skew_clock():
    """For our modules alone: gloo's own time-outs must not run out."""
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for guard in ("audit", "recovery", "runaway"):
        __import__(f"platform_plugins.guards.{guard}.scheduler")
    __import__("platform_plugins.engine.guarding.scheduler")
    clocks = ("monotonic", "time", "thread_time", "process_time")
    fast = {name: partial(lambda n: 1000 * getattr(time, n)(), name) for name in clocks}
    for name, module in list(sys.modules.items()):
        if name.startswith("platform_plugins.") and vars(module).get("time") is time:
            module.time = SimpleNamespace(**vars(time) | fast)


def main(model, output):
    steps, schedule = [], Scheduler.schedule

    def recorded(self, *args, **kwargs):
        step = schedule(self, *args, **kwargs)
        steps.append(sorted(step.num_scheduled_tokens.values()))
        return step

    Scheduler.schedule = recorded
    if os.environ["RANK"] == "1":
        skew_clock()
    llm = LLM(
        model,
        dtype="float16",
        distributed_executor_backend="external_launcher",
        kv_cache_memory_bytes=1 << 26,
        seed=0,
        additional_config={"platform_plugins": {"audit_share": 1}},
        tensor_parallel_size=2,
    )
    plain = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    grammar = StructuredOutputsParams(regex="[a-z]{30}")
    constrained = SamplingParams(temperature=0, structured_outputs=grammar)
    prompts = [[5, TRAP_TOKEN, 7], *(random_prompt(30, seed) for seed in range(6))]
    answers = [
        list(llm.generate({"prompt_token_ids": prompt}, params)[0].outputs[0].token_ids)
        for params in (plain, constrained)
        for prompt in prompts
    ]
    Path(output).write_text(json.dumps({"steps": steps, "answers": answers}))


if __name__ == "__main__":
    main(*sys.argv[1:])
