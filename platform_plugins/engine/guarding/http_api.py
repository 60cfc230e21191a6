"""Has each HTTP API report a failure, or output that was cut short, in its own way."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import cache
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from openai.types.responses import ResponseError, ResponseFailedEvent
from starlette.datastructures import State
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.serve.exception_handling.handlers.vllm_error import (
    vllm_error_handler,
)
from vllm.exceptions import VLLMClientError, VLLMError, VLLMValidationError

from platform_plugins.guards.base import ApiPart
from platform_plugins.guards.shared.harmless_prompts import ModelFault
from platform_plugins.mixing import Stock, mix_into, patch
from platform_plugins.refusals import refuse

if TYPE_CHECKING:
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

# These have no word for vLLM's "repetition", and would call such an answer complete.
_KNOW_ONLY_LENGTH = (
    "openai_serving_responses",
    "anthropic_serving_messages",
    "cohere_serving_chat_v2",
)


class GuardedApi:
    """An endpoint plugin."""

    name, required_tasks = "platform_plugins", None

    def attach_router(self, app: FastAPI) -> None:
        app.add_exception_handler(ModelFault, _without_retry)
        _refuse_beams_under_grammars()

    async def init_state(self, engine: AsyncLLM, state: State, args: Namespace) -> None:
        for name in _KNOW_ONLY_LENGTH:
            if (handler := getattr(state, name, None)) is not None:
                handler.engine_client = _CutShortAsLength(engine)
        if (handler := getattr(state, "openai_serving_responses", None)) is not None:
            mix_into(handler, _FailingResponses)
        if engine:
            guards = engine.input_processor.guards
            await guards.call_async(ApiPart.before_serving, engine)


async def _without_retry(request: Request, error: Exception) -> Response:
    """Recovery has retried already. OpenAI's and Anthropic's clients obey this."""
    response: Response = await vllm_error_handler(request, error)
    response.headers["x-should-retry"] = "false"
    return response


@cache
def _refuse_beams_under_grammars() -> None:
    def checked(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
        shape = self.response_format
        if self.structured_outputs or (shape and shape.type != "text"):
            error = VLLMValidationError(
                "Beam search cannot obey structured_outputs, response_format or a "
                "forced tool call.",
                parameter="use_beam_search",
            )
            refuse(error)
        return stock(self, *args, **kwargs)

    for kind in (ChatCompletionRequest, CompletionRequest):
        patch(kind, "to_beam_search_params")(checked)


class _CutShortAsLength:
    def __init__(self, engine: AsyncLLM) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def generate(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with aclosing(self._engine.generate(*args, **kwargs)) as results:
            async for result in results:
                for output in result.outputs:
                    if output.finish_reason == "repetition":
                        output.finish_reason = "length"
                yield result


class _Failed(ResponseFailedEvent):
    response: ResponsesResponse


class _FailingResponses(OpenAIServingResponses):
    """vLLM breaks a failed stream off, and leaves a background response queued."""

    async def responses_stream_generator(
        self,
        request: ResponsesRequest,
        params: SamplingParams,
        results: Any,
        *args: Any,
        **kwargs: Any,
    ) -> AsyncIterator[Any]:
        stream = super().responses_stream_generator
        count, response = 0, None
        try:
            async with aclosing(
                stream(request, params, _hiding(results), *args, **kwargs)
            ) as events:
                async for event in events:
                    response = response or event.response
                    count += 1
                    yield event
        except _Hidden as hidden:
            failed = self._fail(response, hidden.args[0])
            yield _Failed(
                type="response.failed", sequence_number=count, response=failed
            )

    async def responses_background_stream_generator(
        self, *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        async for event in super().responses_background_stream_generator(
            *args, **kwargs
        ):
            yield event
            if isinstance(event, _Failed):
                return

    async def _run_background_request(
        self, request: ResponsesRequest, *args: Any, **kwargs: Any
    ) -> None:
        try:
            await super()._run_background_request(request, *args, **kwargs)
        except VLLMError as error:
            self._fail(self.response_store[request.request_id], error)

    def _fail(self, response: ResponsesResponse, error: VLLMError) -> ResponsesResponse:
        code: Any = (
            "invalid_prompt" if isinstance(error, VLLMClientError) else "server_error"
        )
        cause = ResponseError(code=code, message=str(error))
        failed = response.model_copy(update={"status": "failed", "error": cause})
        if failed.id in self.response_store:
            self.response_store[failed.id] = failed
        return failed


class _Hidden(Exception):
    """Carries an error past vLLM's own handler, which fails on it."""


async def _hiding(results: Any) -> AsyncIterator[Any]:
    try:
        async with aclosing(results):
            async for result in results:
                yield result
    except VLLMError as error:
        raise _Hidden(error) from None
