"""Refuses inputs that are not finite, and fails /health while nothing can be answered.

Failed requests prove nothing, since one client can send any number of poisonous
prompts. They only make the next health check start a request of our own.
"""

from __future__ import annotations

import asyncio
from http import HTTPStatus
from typing import TYPE_CHECKING

import torch
from vllm.exceptions import (
    GracefulHTTPError,
    RetryableRequestError,
    VLLMValidationError,
)

from platform_plugins.guards.base import ApiPart
from platform_plugins.guards.shared.advice import name_of
from platform_plugins.guards.shared.harmless_prompts import ModelFault, why_unable
from platform_plugins.log import get_logger

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.async_llm import AsyncLLM

logger = get_logger(__name__)

FAILURES_BEFORE_SELF_CHECK = 3


class SentinelApi(ApiPart):
    _why_failing: str | None = None
    _self_check: asyncio.Task[None] | None = None
    _due_at = FAILURES_BEFORE_SELF_CHECK

    def check_request(self, request: EngineCoreRequest) -> None:
        if not self.options.enforcing:
            return
        dtype = self.config.model_config.dtype
        given = [("prompt_embeds", request.prompt_embeds)]
        for feature in request.mm_features or ():
            items = (feature.data or {}).items()
            given += [
                (name, item.data) for name, item in items if name.endswith("embeds")
            ]
        for name, vectors in given:
            if torch.is_tensor(vectors) and not vectors.to(dtype).isfinite().all():
                raise VLLMValidationError(
                    f"{name} holds values that are not finite in {name_of(dtype)}.",
                    parameter=name,
                )

    def check_health(self, engine: AsyncLLM) -> None:
        """Never waits: on a busy server its own prompt queues like any other."""
        suspect = self._why_failing or ModelFault.count >= self._due_at
        if suspect and (self._self_check is None or self._self_check.done()):
            self._due_at = ModelFault.count + FAILURES_BEFORE_SELF_CHECK
            self._self_check = asyncio.create_task(self._judge(engine))
        if self._why_failing:
            raise GracefulHTTPError(
                f"Even harmless prompts fail. {self._why_failing}",
                HTTPStatus.SERVICE_UNAVAILABLE,
            )

    async def _judge(self, engine: AsyncLLM) -> None:
        try:
            failure = await why_unable(engine)
        except (RetryableRequestError, GracefulHTTPError) as error:  # a 503
            logger.warning("The self-check for /health was turned away: %s", error)
            self._due_at = 0  # the next check asks again
            return
        except Exception:
            logger.exception("The self-check for /health could not run.")
            return
        if failure and not self._why_failing:
            logger.error("/health is now 503: a harmless prompt fails too. %s", failure)
        elif self._why_failing and not failure:
            logger.warning(
                "/health is 200 again: the device answers a harmless prompt."
            )
        self._why_failing = failure
        self._due_at = ModelFault.count + FAILURES_BEFORE_SELF_CHECK
