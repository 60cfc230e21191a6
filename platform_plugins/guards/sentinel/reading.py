"""Reads the sentinel's findings out of a step's output."""

import math
from collections.abc import Mapping

import torch
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput
from vllm.v1.request import Request

from platform_plugins.guards.shared.fault import Fault
from platform_plugins.kernels.row_scan import LEAST_READING, RowState

# Fewer numbers than this can be equal by chance.
_SHORTEST_FLAT_VECTOR = 16


def take_flags(output: ModelRunnerOutput) -> dict[str, int]:
    """Of each request that has a new token. vLLM would count them as NaNs."""
    flags = output.num_nans_in_logits
    if not flags or not any(f < 0 or f >= LEAST_READING for f in flags.values()):
        return {}
    output.num_nans_in_logits = None
    if all(output.sampled_token_ids):
        return flags
    sampled = zip(output.req_ids, output.sampled_token_ids, strict=True)
    # A prompt's earlier chunks have a row of logits too, but emit no token.
    return {name: flags[name] for name, tokens in sampled if tokens}


def may_have_faults(output: ModelRunnerOutput, flags: Mapping[str, int]) -> bool:
    """Most steps have none, and this is quick."""
    scores = output.prompt_logprobs_dict or output.prompt_token_id_logprobs_dict
    return bool(scores or output.pooler_output or (flags and min(flags.values()) < 0))


def faults_in(
    output: ModelRunnerOutput,
    flags: Mapping[str, int],
    requests: Mapping[str, Request],
    vocab_size: int,
    flat: bool,
) -> dict[str, Fault]:
    faults = {name: Fault.from_flag(flag) for name, flag in flags.items() if flag < 0}
    # These are on the host by now, so they need no flag from the device.
    for name, vector in zip(output.req_ids, output.pooler_output or (), strict=False):
        if vector is not None and vector.is_floating_point() and name in requests:
            is_embedding = requests[name].pooling_params.task in (
                "embed",
                "token_embed",
            )
            if state := _of_vector(vector, flat and is_embedding):
                faults[name] = Fault(state, model_at_fault=True)
    for name, scores in output.prompt_logprobs_dict.items():
        if scores is not None and (state := _of_prompt(scores, vocab_size, flat)):
            faults[name] = Fault(state, model_at_fault=True, in_prompt=True)
    for name, chosen in output.prompt_token_id_logprobs_dict.items():
        if chosen.isnan().any():
            faults[name] = Fault(RowState.NAN, model_at_fault=True, in_prompt=True)
    return faults


def _of_vector(vector: torch.Tensor, flat: bool) -> RowState:
    if not vector.isfinite().all():
        return RowState.NAN if vector.isnan().any() else RowState.INF
    if flat and vector.numel() >= _SHORTEST_FLAT_VECTOR:
        return RowState.FLAT if vector.amin() == vector.amax() else RowState.HEALTHY
    return RowState.HEALTHY


def _of_prompt(scores: LogprobsTensors, vocab_size: int, flat: bool) -> RowState:
    if scores.logprobs.isnan().any():
        return RowState.NAN
    if scores.logprobs.isposinf().any():
        return RowState.INF
    # Only in a flat row is the least likely token as likely as the mean.
    is_least = scores.selected_token_ranks >= vocab_size
    is_mean = (scores.logprobs[:, 0] + math.log(vocab_size)).abs() < 1e-4
    return RowState.FLAT if flat and (is_least & is_mean).any() else RowState.HEALTHY
