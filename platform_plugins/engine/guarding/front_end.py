"""Calls the guards' parts where requests come in, and hands their errors to clients."""

import asyncio
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import vllm.plugins
from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
from vllm.exceptions import GenerationError
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import OutputProcessor

from platform_plugins import reliance
from platform_plugins.engine.guarding.request_limits import (
    check_logit_bias,
    check_parameters,
)
from platform_plugins.engine.guarding.scheduler import MODEL_FAULT
from platform_plugins.guards.base import NOTICE
from platform_plugins.guards.canary import ModelFault
from platform_plugins.guards.team import Team
from platform_plugins.mixing import Mixin, Stock, mix_into, patch, replaced


def guard_front_end(processor: InputProcessor) -> "GuardedInputProcessor":
    """Call it before the processor is initialized, which binds its methods."""
    _take_requests()
    _report_errors()
    return mix_into(processor, GuardedInputProcessor)


class GuardedInputProcessor(Mixin):
    def start_guards(self) -> None:
        self.guards = Team("api", self.vllm_config, self).parts.values()

    def process_inputs(
        self, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        check_parameters(params, {"request_id": request_id, **kwargs})
        for part in self.guards:
            part.check_params(params)
        request = super().process_inputs(request_id, prompt, params, *args, **kwargs)
        check_parameters(None, {"cache_salt": request.cache_salt})
        for part in self.guards:
            part.check_request(request)
        return request


@cache
def _take_requests() -> None:
    @patch(SamplingParams, "from_optional")
    def _(stock: Stock, *args: Any, **kwargs: Any) -> SamplingParams:
        check_logit_bias(kwargs.get("logit_bias"))
        return stock(*args, **kwargs)

    @patch(AsyncLLM, "add_request")
    async def _(
        stock: Stock,
        self: Any,
        request_id: str,
        prompt: Any,
        params: Any,
        *a: Any,
        **kw: Any,
    ) -> Any:
        for part in self.input_processor.guards:
            if (work := part.pending(params)) and not work.done():
                with suppress(Exception):  # `check_params` gets it next
                    await asyncio.shield(asyncio.wrap_future(work))
        return await stock(self, request_id, prompt, params, *a, **kw)

    @patch(AsyncLLM, "check_health")
    async def _(stock: Stock, self: AsyncLLM) -> None:
        await stock(self)
        for part in self.input_processor.guards:
            part.check_health(self)

    @patch(vllm.plugins, "load_endpoint_plugins")
    def _(stock: Stock, *args: Any, **kwargs: Any) -> list[Any]:
        ours = reliance.start("http", f"{__package__}.http_api:GuardedApi")
        return [*stock(*args, **kwargs), *filter(None, [ours])]


@cache
def _report_errors() -> None:
    @patch(RequestError, "to_exception")
    def _(stock: Stock, self: RequestError) -> Exception:
        if self.code != MODEL_FAULT:
            return stock(self)
        ModelFault.count += 1
        return ModelFault(self.message)

    @patch(OutputProcessor, "process_outputs")
    def _(stock: Stock, self: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        failure = None
        for output in outputs:
            if output.request_id == NOTICE:
                self.notice = output.stop_reason
            state = output.error and self.request_states.get(output.request_id)
            if state and state.queue is None and state.detokenizer is None:
                output.pooling_output = torch.empty(0)
                failure = failure or output.error.to_exception()
        processed = stock(self, outputs, *args, **kwargs)
        if failure:
            raise failure
        return processed

    @patch(BeamSearchOfflineMixin, "beam_search")
    def _(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
        run = self._render_and_run_requests

        def run_checked(*args: Any, **kwargs: Any) -> Any:
            results = run(*args, **kwargs)
            for result in results:
                if result.outputs[0].finish_reason == "error":
                    raise GenerationError(str(result.outputs[0].stop_reason))
            return results

        with replaced(self, "_render_and_run_requests", run_checked):
            return stock(self, *args, **kwargs)
