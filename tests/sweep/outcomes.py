"""What becomes of each architecture on the CPU platform."""

import json
import multiprocessing
import re
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import openai
import torch

from tests.support.layers import blames_a_layer
from tests.support.machines import SMALL
from tests.support.models import random_prompt
from tests.support.oracle import TOLERANCE, assert_greedy, reference_logits
from tests.support.quick_start import HEAVY_IMPORTS, start_quickly
from tests.support.server import Server, StartupError
from tests.support.versions import IS_VLLM_0_35
from tests.sweep.tiny import write_gptq, write_plain

RIGHT, REFUSED, UPSTREAM, WRONG, CRASHED = KINDS = (
    "Right",
    "Refused",
    "Fails in vLLM",
    "Wrong",
    "Crashed",
)
FAULTS = {WRONG, CRASHED}
PROMPTS = [random_prompt(length, seed=length) for length in (2, 17, 70)]
MAX_MODEL_LEN = 128
# In float16, a near tie between two experts could pass for a wrong answer.
FLAGS = ("--dtype", "float32", "--max-model-len", MAX_MODEL_LEN, *SMALL)
STEP_TOKENS = 48  # which splits the longest prompt
# vLLM 0.35 does not split this one's prompts, and never starts one that does not fit.
WIDER_STEPS = {"HrmTextForCausalLM": 72} if IS_VLLM_0_35 else {}

# Where vLLM means to differ from Transformers: its window is one token wider, as in
# Cohere's training, and it computes xIELU's two constants in bfloat16.
WIDER_WINDOW = ("Cohere2ForCausalLM", "Cohere2MoeForCausalLM")
TOLERANCES = {"ApertusForCausalLM": 0.05}

# What the log says when vLLM's own code fails on any hardware, and the cause.
_UPSTREAM_FAULTS = {
    r"not initialized .*\.router\.e_score": "its loader drops the router's bias",
    r"KeyError: .*\.q_a_proj\.": "it builds `q_a_proj` unquantized",
    "Dory weight .*: expected shape": "its loader expects the shapes of plain weights",
}
# Only a feature that the platform lacks counts. To refuse sound weights is a fault.
_REFUSALS = {
    r"Cannot serve .*, which does not support (.*?)\.( \[|$)": r"\1",
    r"Cannot serve .*: vLLM cannot reorder .* packed (\w+)": r"a packed `\1`",
    r"Cannot serve .*: its experts have (.*?)\. ": r"experts with \1",
}


def architectures():
    """The causal language models that both vLLM and Transformers define."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm.model_executor.models import registry

    in_vllm = registry._TEXT_GENERATION_MODELS | registry._TRANSFORMERS_SUPPORTED_MODELS
    in_both = in_vllm.keys() & MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return sorted(in_both, key=str.lower)


def outcomes(architecture, folder):
    """Plain and GPTQ. Each is one of `KINDS`, and any reason after a colon."""
    plain = write_plain(architecture, folder / "plain")
    if refusal := _refusal(plain):
        return refusal, refusal
    reference = shutil.copytree(plain, folder / "reference")
    gptq, rounded = write_gptq(plain, folder)
    if architecture in WIDER_WINDOW:
        _widen_window(reference)
        _widen_window(rounded)
    tolerance = TOLERANCES.get(architecture, TOLERANCE["float32"])
    step = WIDER_STEPS.get(architecture, STEP_TOKENS)
    serve = partial(_serve, tolerance=tolerance, step_tokens=step)
    return serve(plain, reference), serve(gptq, rounded)


def _widen_window(model):
    config = json.loads((model / "config.json").read_text())
    config["sliding_window"] += 1
    (model / "config.json").write_text(json.dumps(config))


def _refusal(model):
    # Not in this process: vLLM replaces config classes that the oracle needs.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*HEAVY_IMPORTS, __name__])
    with ProcessPoolExecutor(1, context) as pool:
        error = pool.submit(_configuration_error, str(model)).result()
    return error and _failure(error)


def _configuration_error(model):
    from vllm.engine.arg_utils import EngineArgs

    start_quickly()
    arguments = EngineArgs(model, dtype="float32", max_model_len=MAX_MODEL_LEN)
    try:
        arguments.create_engine_config()
    except Exception as error:  # noqa: BLE001
        return f"{type(error).__name__}: {error}"
    return None


def _serve(model, reference, tolerance, step_tokens):
    try:
        with Server(model, *FLAGS, "--max-num-batched-tokens", step_tokens) as server:
            try:
                choices = server.complete_together(
                    PROMPTS, 12, logprobs=0, prompt_logprobs=0, ignore_eos=True
                )
            except openai.APIError:
                return _failure(server.log)
            if "The audit passes" not in server.log or "engine again" in server.log:
                return CRASHED
            if blames_a_layer(server.log):
                print(server.log[-20_000:])
                return CRASHED
    except StartupError as error:
        return _failure(str(error))
    try:
        for choice in choices:
            _assert_prompt_logprobs(reference, choice, tolerance)
            assert_greedy(reference, choice, "float32", tolerance)
    except AssertionError as error:
        print(error)
        return WRONG
    return RIGHT


def _assert_prompt_logprobs(reference, choice, tolerance):
    """A greedy token can be so likely that its logprob says little. These are not."""
    first, *rest = choice.prompt_token_ids
    logprobs = reference_logits(reference, [first], rest).log_softmax(-1)
    served = [
        candidates[str(token)]["logprob"]
        for token, candidates in zip(rest, choice.prompt_logprobs[1:], strict=True)
    ]
    gaps = torch.tensor(served) - logprobs[range(len(rest)), rest]
    assert gaps.abs().max() <= tolerance, gaps


def _failure(log):
    for message, reason in _REFUSALS.items():
        if refusal := re.search(message, log, re.M):
            return f"{REFUSED}: {refusal.expand(reason)}"
    for symptom, cause in _UPSTREAM_FAULTS.items():
        if re.search(symptom, log):
            return f"{UPSTREAM}: {cause}"
    print(log[-20_000:])
    return CRASHED
