"""Calls the guards' parts where requests come in, and hands their errors to clients."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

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
from platform_plugins.engine.guarding.verdicts import KnownVerdicts
from platform_plugins.guards.base import ApiPart
from platform_plugins.guards.dispatcher import Dispatcher
from platform_plugins.guards.shared.harmless_prompts import ModelFault
from platform_plugins.mixing import Mixin, Stock, mix_into, patch, replaced

if TYPE_CHECKING:
    from vllm.inputs import PromptType
    from vllm.pooling_params import PoolingParams
    from vllm.v1.engine import EngineCoreOutput


def guard_front_end(processor: InputProcessor) -> GuardedInputProcessor:
    """Call it before the processor is initialized, which binds its methods."""
    _take_requests()
    _report_errors()
    return mix_into(processor, GuardedInputProcessor)


class _FrontEndDispatcher(Dispatcher):
    """Only its own part goes off: no client's input may turn off one in the engine."""

    def _note_failure(self, name: str, hook: str, error: Exception) -> None:
        is_new = name not in self.failures
        super()._note_failure(name, hook, error)
        if is_new:  # or it is `turn_off` itself that has failed
            self.turn_off({name: self.failures[name]})
            reliance.start("metrics", f"{__package__}.metrics:show_as_off", name)


class GuardedInputProcessor(Mixin):
    def start_guards(self) -> None:
        self.guards = _FrontEndDispatcher("api", self.vllm_config, self)

    def process_inputs(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        check_parameters(params, {"request_id": request_id, **kwargs})
        self.guards.call(ApiPart.check_params, params)
        request = super().process_inputs(request_id, prompt, params, *args, **kwargs)
        check_parameters(None, {"cache_salt": request.cache_salt})
        self.guards.call(ApiPart.check_request, request)
        return request


def _verdicts_of(processor: OutputProcessor) -> KnownVerdicts:
    return vars(processor).setdefault("engine_verdicts", KnownVerdicts())


@cache
def _take_requests() -> None:
    @patch(SamplingParams, "from_optional")
    def check_bias_before_clamping(
        stock: Stock, *args: Any, **kwargs: Any
    ) -> SamplingParams:
        check_logit_bias(kwargs.get("logit_bias"))
        return stock(*args, **kwargs)

    @patch(AsyncLLM, "add_request")
    async def await_pending_checks(
        stock: Stock,
        self: AsyncLLM,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        *a: Any,
        **kw: Any,
    ) -> Any:
        for work in self.input_processor.guards.call(ApiPart.pending_check, params):
            if work and not work.done():
                with suppress(Exception):  # `check_params` gets it next
                    await asyncio.shield(asyncio.wrap_future(work))
        return await stock(self, request_id, prompt, params, *a, **kw)

    @patch(AsyncLLM, "check_health")
    async def check_guards_health(stock: Stock, self: AsyncLLM) -> None:
        await stock(self)
        _verdicts_of(self.output_processor).raise_if_wrong(engines=1)
        self.input_processor.guards.call(ApiPart.check_health, self)

    @patch(AsyncLLM, "check_admission")
    def refuse_before_streaming(
        stock: Stock, self: AsyncLLM, *args: Any, **kwargs: Any
    ) -> None:
        stock(self, *args, **kwargs)
        # While one engine is right, each of the others refuses its own requests.
        engines = self.vllm_config.parallel_config.data_parallel_size
        _verdicts_of(self.output_processor).raise_if_wrong(engines)

    @patch(vllm.plugins, "load_endpoint_plugins")
    def add_our_endpoints(stock: Stock, *args: Any, **kwargs: Any) -> list[Any]:
        ours = reliance.start("http", f"{__package__}.http_api:GuardedApi")
        return [*stock(*args, **kwargs), *filter(None, [ours])]


@cache
def _report_errors() -> None:
    @patch(RequestError, "to_exception")
    def raise_model_fault(stock: Stock, self: RequestError) -> Exception:
        if self.code != MODEL_FAULT:
            return stock(self)
        ModelFault.count += 1
        return ModelFault(self.message)

    @patch(OutputProcessor, "process_outputs")
    def take_notices_and_errors(
        stock: Stock,
        self: OutputProcessor,
        outputs: list[EngineCoreOutput],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        failure, verdicts = None, _verdicts_of(self)
        for output in outputs:
            verdicts.take(output)
            state = output.error and self.request_states.get(output.request_id)
            if state and state.queue is None and state.detokenizer is None:
                output.pooling_output = torch.empty(0)
                failure = failure or output.error.to_exception()
        processed = stock(self, outputs, *args, **kwargs)
        if failure:
            raise failure
        return processed

    @patch(BeamSearchOfflineMixin, "beam_search")
    def raise_failed_beams(
        stock: Stock, self: BeamSearchOfflineMixin, *args: Any, **kwargs: Any
    ) -> Any:
        run = self._render_and_run_requests

        def run_checked(*args: Any, **kwargs: Any) -> Any:
            results = run(*args, **kwargs)
            for result in results:
                if result.outputs[0].finish_reason == "error":
                    raise GenerationError(str(result.outputs[0].stop_reason))
            return results

        with replaced(self, "_render_and_run_requests", run_checked):
            return stock(self, *args, **kwargs)
