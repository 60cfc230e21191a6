"""Asks the engine a harmless prompt of our own."""

from __future__ import annotations

import uuid
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from vllm import PoolingParams, SamplingParams
from vllm.exceptions import GenerationError

from platform_plugins.guards.shared.advice import DAMAGED_WEIGHTS

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

# Two, with nothing in common: neither a rare word nor a passing fault costs a replica.
TEXTS = ("The river rose.", "2+2=4")
TOKENS = ([10, 20, 30, 40], [5, 7])
"""For a model with no tokenizer."""
_TEXT_TASKS = ("generate", "embed", "classify", "token_embed", "token_classify")


class ModelFault(GenerationError):
    """The model's numbers failed, and nothing cured them."""

    count = 0
    """In this process. The metrics would tell too, but they can be turned off."""


def sampling_params() -> SamplingParams:
    # The second token is decoded from the cache. The seed leaves --seed's alone.
    return SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, seed=0)


def text_task(supported: Collection[str]) -> str | None:
    return next((task for task in _TEXT_TASKS if task in supported), None)


def why_constant(embeddings: list[torch.Tensor]) -> str | None:
    if len(embeddings) == 2 and torch.equal(*embeddings):
        return f"It gives every text the same embedding. {DAMAGED_WEIGHTS}"
    return None


async def why_unable(engine: AsyncLLM) -> str | None:
    if (task := text_task(await engine.get_supported_tasks())) is None:
        return None
    failures, vectors = [], []
    prompts: list[dict[str, Any]] = [{"prompt": text} for text in TEXTS]
    if engine.model_config.skip_tokenizer_init:
        prompts = [{"prompt_token_ids": list(tokens)} for tokens in TOKENS]
    for prompt in prompts:
        try:
            output = await _ask(engine, task, prompt)
        except ModelFault as error:
            failures.append(str(error))
            continue
        if task != "embed":
            return None
        vectors.append(output.outputs.data)
    return why_constant(vectors) if vectors else failures[0]


async def _ask(engine: AsyncLLM, task: str, prompt: dict[str, Any]) -> Any:
    name = f"self-check-{uuid.uuid4().hex}"
    # The salt keeps it from a cached prefix, and from recovery's memory of failures.
    prompt = {**prompt, "cache_salt": name}
    if task == "generate":
        outputs = engine.generate(prompt, sampling_params(), name)
    else:
        outputs = engine.encode(prompt, PoolingParams(task=task), name)
    return [output async for output in outputs][-1]
