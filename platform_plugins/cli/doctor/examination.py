"""Loads a model as `vllm serve` would, and measures it."""

import argparse
import gc
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from platform_plugins.cli.doctor.reference import Unavailable, reference_logprobs
from platform_plugins.cli.doctor.report import MAX_PROMPT_TOKENS, LayerPeak, Report

TEXT = (
    "The village stood at the foot of a hill, where the river turned to the south. "
    "Every morning the baker opened his shop before the sun came up, and the smell of "
    "fresh bread filled the street. The children walked to school together, and in the "
    "afternoon they played in the fields until it was time to go home for dinner."
)


def examine(args: argparse.Namespace, progress: Callable[[str], None]) -> Report:
    progress("Importing vLLM")
    from vllm import LLM

    report = Report(args.model, args.dtype)
    progress(f"Loading {args.model}")
    try:
        llm = LLM(
            args.model,
            dtype=args.dtype,
            tensor_parallel_size=args.tensor_parallel_size,
            trust_remote_code=args.trust_remote_code,
            enforce_eager=True,
            max_model_len=-1,
            max_num_seqs=1,
        )
    except (OSError, RuntimeError, ValueError) as error:
        report.refusal = " ".join(str(error).split())
        return report
    config = llm.model_config
    report.dtype = str(config.dtype).removeprefix("torch.")
    report.limit = torch.finfo(config.dtype).max

    tokenizer = llm.get_tokenizer()
    text = tokenizer.encode(TEXT)[: config.max_model_len - 1]
    inputs = [text]
    if args.prompt:
        inputs.append(tokenizer.encode(args.prompt))
        if len(inputs[1]) > (most := min(MAX_PROMPT_TOKENS, config.max_model_len - 1)):
            raise SystemExit(
                f"--prompt has {len(inputs[1])} tokens; {most} is the most."
            )

    logprobs = None
    if config.runner_type == "generate":
        progress("Generating")
        logprobs = _generate(llm, inputs, report)
    progress("Measuring each layer")
    _measure(llm, inputs, report)
    if logprobs is None:
        return report

    report.perplexity = float((-logprobs.mean()).exp())
    progress("Comparing with Transformers")
    del llm
    gc.collect()
    try:
        expected = reference_logprobs(config, text)
    except Unavailable as why:
        report.notes.append(f"Not compared with Transformers: {why}.")
    else:
        report.transformers_perplexity = float((-expected.mean()).exp())
        report.logprob_gap = float((logprobs - expected).abs().mean())
    return report


def _generate(llm: Any, inputs: list[list[int]], report: Report) -> torch.Tensor | None:
    """The text's logprobs. Recovery gets to act on the way, as it would in a server."""
    from vllm import SamplingParams

    def complete(tokens: list[int], **parameters: Any) -> Any:
        sampling = SamplingParams(temperature=0, **parameters)
        return llm.generate({"prompt_token_ids": tokens}, sampling, use_tqdm=False)[0]

    for tokens in inputs:
        if (
            answer := complete(tokens, max_tokens=4).outputs[0]
        ).finish_reason == "error":
            report.refusal = answer.stop_reason
            return None
    scored = complete(inputs[0], max_tokens=1, prompt_logprobs=0).prompt_logprobs
    pairs = zip(inputs[0][1:], scored[1:], strict=True)
    return torch.tensor([choices[token].logprob for token, choices in pairs])


def _measure(llm: Any, inputs: list[list[int]], report: Report) -> None:
    from platform_plugins.guards.headroom.survey import survey

    found = llm.collective_rpc(survey, args=(inputs,))[0]
    report.notes += found.notes
    report.headroom_factors = {site: 2**shift for site, shift in found.plan.items()}
    report.layers = _by_layer(found.peaks)


def _by_layer(peaks: Sequence[Any]) -> list[LayerPeak]:
    worst: dict[str, LayerPeak] = {}
    for peak in peaks:
        block = re.match(r".*?\.\d+(?=\.)", peak.layer)
        name = block[0] if block else peak.layer
        known = worst.get(name)
        # After the first value that is not finite, the rest only inherit it.
        if known is None or (
            math.isfinite(known.peak) and not peak.value <= known.peak
        ):
            worst[name] = LayerPeak(
                name, peak.value, f"the {peak.place} of {peak.layer}"
            )
    return list(worst.values())
