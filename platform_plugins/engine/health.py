"""A server is ready, and healthy, only while it can answer a harmless prompt.

Failed requests prove nothing, since one client can send any number of poisonous
prompts. They only make the next health check start a request of our own.
"""

import asyncio
import uuid
from contextlib import nullcontext
from http import HTTPStatus
from typing import Any

import torch
from vllm import PoolingParams, SamplingParams
from vllm.exceptions import GenerationError, GracefulHTTPError, RetryableRequestError

from platform_plugins.engine.metrics import GuardStatLogger
from platform_plugins.guards.advice import DAMAGED_WEIGHTS
from platform_plugins.log import get_logger
from platform_plugins.mixing import replaced
from platform_plugins.options import read_options
from platform_plugins.quantization.errors import CheckpointError

logger = get_logger(__name__)

FAILURES_BEFORE_CANARY = 3
# Two, with nothing in common: neither a rare word nor a passing fault costs a replica.
_PROMPTS = ({"prompt": "The river rose."}, {"prompt": "2+2=4"})
_TOKENS = ({"prompt_token_ids": [10, 20, 30, 40]}, {"prompt_token_ids": [5, 7]})
_TEXT_TASKS = ("generate", "embed", "classify", "token_embed", "token_classify")


class ModelFault(GenerationError):
    """The model's numbers failed, and nothing cured them."""


async def prove_ready(engine: Any) -> None:
    config = engine.vllm_config
    options = read_options(config.additional_config)
    if not (options.enforces("preflight") and options.runs("sentinel")):
        return
    model = config.model_config
    # A connector's instance may serve only half a request, or need its own kind of id.
    is_part = config.kv_transfer_config or config.ec_transfer_config
    is_dummy = config.load_config.load_format == "dummy"
    if is_part or is_dummy or model.is_encoder_decoder or model.is_diffusion:
        logger.info("Preflight sends no prompt of its own to this kind of server.")
        return
    try:
        with _uncounted(engine.logger_manager):
            failure = await _why_unable(engine)
    except Exception:
        logger.exception("Preflight's own prompt could not run, and is left out.")
        return
    if failure:
        raise CheckpointError(
            f"Preflight refuses this model: even harmless prompts fail. {failure}"
        )
    logger.info("Preflight passes: the model answers a prompt.")


class DeviceHealth:
    def __init__(self) -> None:
        self._why_failing: str | None = None
        self._failures = 0
        self._canary: asyncio.Task[None] | None = None

    def count_failure(self) -> None:
        self._failures += 1

    def check(self, engine: Any) -> None:
        """Never waits: on a busy server the canary queues like any other request."""
        suspect = self._why_failing or self._failures >= FAILURES_BEFORE_CANARY
        if suspect and (self._canary is None or self._canary.done()):
            self._failures = 0
            self._canary = asyncio.create_task(self._judge(engine))
        if self._why_failing:
            raise GracefulHTTPError(
                f"Even harmless prompts fail. {self._why_failing}",
                HTTPStatus.SERVICE_UNAVAILABLE,
            )

    async def _judge(self, engine: Any) -> None:
        try:
            failure = await _why_unable(engine)
        except RetryableRequestError as error:  # a paused engine
            logger.warning("The health canary was turned away: %s", error)
            self._failures = FAILURES_BEFORE_CANARY  # the next check asks again
            return
        except Exception:
            logger.exception("The health canary could not run.")
            return
        if failure and not self._why_failing:
            logger.error("/health is now 503: a harmless prompt fails too. %s", failure)
        elif self._why_failing and not failure:
            logger.warning(
                "/health is 200 again: the device answers a harmless prompt."
            )
        self._why_failing, self._failures = failure, 0


health = DeviceHealth()


def _uncounted(manager: Any) -> Any:
    """vLLM's own metrics count only its users' requests."""
    if manager is None:
        return nullcontext()
    ours = [x for x in manager.stat_loggers if isinstance(x, GuardStatLogger)]
    return replaced(manager, "stat_loggers", ours)


async def _why_unable(engine: Any) -> str | None:
    tasks = await engine.get_supported_tasks()
    if (task := next((t for t in _TEXT_TASKS if t in tasks), None)) is None:
        return None
    failures, vectors = [], []
    for prompt in _TOKENS if engine.model_config.skip_tokenizer_init else _PROMPTS:
        try:
            output = await _ask(engine, task, prompt)
        except ModelFault as error:
            failures.append(str(error))
            continue
        if task != "embed":
            return None
        vectors.append(output.outputs.data)
    if len(vectors) == 2 and torch.equal(*vectors):
        return f"It gives every text the same embedding. {DAMAGED_WEIGHTS}"
    return None if vectors else failures[0]


async def _ask(engine: Any, task: str, prompt: dict[str, Any]) -> Any:
    name = f"health-canary-{uuid.uuid4().hex}"
    # The salt keeps it from a cached prefix, and from recovery's memory of failures.
    prompt = {**prompt, "cache_salt": name}
    if task == "generate":
        # The second token is decoded from the cache. The seed leaves --seed's alone.
        params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, seed=0)
        outputs = engine.generate(prompt, params, name)
    else:
        outputs = engine.encode(prompt, PoolingParams(task=task), name)
    return [output async for output in outputs][-1]
