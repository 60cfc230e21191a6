"""Turns /health unhealthy while the device cannot answer even a harmless prompt.

Failed requests prove nothing, since one client can send any number of poisonous
prompts. They only make the next health check start a request of our own.
"""

import asyncio
import uuid
from typing import Any

from vllm import PoolingParams, SamplingParams
from vllm.exceptions import GenerationError, RetryableRequestError

from platform_plugins.log import get_logger

logger = get_logger(__name__)

FAILURES_BEFORE_CANARY = 3
_PROMPT = "The river rose overnight."
_TOKENS = [10, 20, 30, 40]


class DeviceHealth:
    """Lives in the API server."""

    def __init__(self) -> None:
        self.failing = False
        self._failures = 0
        self._canary: asyncio.Task[None] | None = None

    def count_failure(self) -> None:
        self._failures += 1

    def look(self, engine: Any) -> None:
        """Never waits: on a busy server the canary queues like any other request."""
        suspect = self.failing or self._failures >= FAILURES_BEFORE_CANARY
        if suspect and (self._canary is None or self._canary.done()):
            self._failures = 0
            self._canary = asyncio.create_task(self._judge(engine))

    async def _judge(self, engine: Any) -> None:
        try:
            # Twice, so that a passing fault does not cost a replica.
            failure = await _ask(engine) and await _ask(engine)
        except RetryableRequestError as error:
            logger.warning("The health canary was turned away: %s", error)
            self._failures = FAILURES_BEFORE_CANARY  # the next check asks again
            return
        except Exception:
            logger.exception("The health canary could not run.")
            return
        if failure and not self.failing:
            logger.error("/health is now 503: a harmless prompt fails too. %s", failure)
        elif self.failing and not failure:
            logger.warning(
                "/health is 200 again: the device answers a harmless prompt."
            )
        self.failing, self._failures = bool(failure), 0


async def _ask(engine: Any) -> str | None:
    """Why the model failed, if it did."""
    name = f"health-canary-{uuid.uuid4().hex}"
    # The salt keeps it from a cached prefix, and from recovery's memory of failures.
    prompt: dict[str, Any] = {"cache_salt": name}
    if engine.model_config.skip_tokenizer_init:
        prompt["prompt_token_ids"] = _TOKENS
    else:
        prompt["prompt"] = _PROMPT
    if engine.model_config.runner_type == "generate":
        # The second token is decoded from the cache.
        params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True)
        outputs = engine.generate(prompt, params, name)
    else:
        task, *_ = await engine.get_supported_tasks()
        outputs = engine.encode(prompt, PoolingParams(task=task), name)
    try:
        async for _ in outputs:
            pass
    except RetryableRequestError:  # a paused engine, which says nothing of the device
        raise
    except GenerationError as error:
        return str(error)
    return None
