"""The guards' part where requests come in: in `AsyncLLM`, and in the `LLM` class."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cache
from typing import Any

import torch
import vllm.plugins
from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
from vllm.exceptions import GenerationError
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.structured_output import backend_xgrammar

from platform_plugins.engine.health import ModelFault, health
from platform_plugins.engine.request_limits import (
    check_embeddings,
    check_logit_bias,
    check_parameters,
)
from platform_plugins.guards.grammar_trial import GrammarRefused, GrammarTrials
from platform_plugins.guards.recovery import MODEL_FAULT
from platform_plugins.mixing import patch, replaced
from platform_plugins.options import read_options

Stock = Callable[..., Any]
_stock_parse = backend_xgrammar.validate_xgrammar_grammar


def guard_inputs(processor: InputProcessor) -> None:
    config = processor.vllm_config
    processor.options = read_options(config.additional_config)
    processor.trials = None
    if processor.options.enforces("runaway") and processor.tokenizer is not None:
        processor.trials = GrammarTrials(config, processor.tokenizer, _stock_parse)
        backend_xgrammar.validate_xgrammar_grammar = processor.trials.parse


def _verdict(processor: InputProcessor, params: Any) -> Future[str] | None:
    constraint = getattr(params, "structured_outputs", None)
    if processor.trials is None or constraint is None:
        return None
    return (
        None if constraint.all_constraints_none() else processor.trials.verdict(params)
    )


@cache
def patch_front_end() -> None:
    @patch(InputProcessor, "process_inputs")
    def _(
        stock: Stock,
        self: Any,
        request_id: str,
        prompt: Any,
        params: Any,
        *args: Any,
        **kwargs: Any,
    ) -> EngineCoreRequest:
        # The platform's `validate_request` comes after vLLM has used these.
        check_parameters(params, {"request_id": request_id, **kwargs})
        if (verdict := _verdict(self, params)) and (why := verdict.result()):
            raise GrammarRefused(why)
        request = stock(self, request_id, prompt, params, *args, **kwargs)
        check_parameters(None, {"cache_salt": request.cache_salt})
        if self.options.enforces("sentinel"):
            check_embeddings(request, self.model_config.dtype)
        return request

    @patch(SamplingParams, "from_optional")
    def _(stock: Stock, *args: Any, **kwargs: Any) -> SamplingParams:
        # It would clamp a NaN to -100.
        check_logit_bias(kwargs.get("logit_bias"))
        return stock(*args, **kwargs)

    @patch(AsyncLLM, "add_request")
    async def _(
        stock: Stock,
        self: Any,
        request_id: str,
        prompt: Any,
        params: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # vLLM processes inputs on the event loop, which must not wait for a trial.
        if (verdict := _verdict(self.input_processor, params)) and not verdict.done():
            await asyncio.shield(asyncio.wrap_future(verdict))
        return await stock(self, request_id, prompt, params, *args, **kwargs)

    @patch(RequestError, "to_exception")
    def _(stock: Stock, self: RequestError) -> Exception:
        # The counters would tell us too, but --disable-log-stats stops them.
        if self.code != MODEL_FAULT:
            return stock(self)
        health.count_failure()
        return ModelFault(self.message)

    @patch(AsyncLLM, "check_health")
    async def _(stock: Stock, self: AsyncLLM) -> None:
        await stock(self)
        health.check(self)

    @patch(vllm.plugins, "load_endpoint_plugins")
    def _(stock: Stock, *args: Any, **kwargs: Any) -> list[Any]:
        # vLLM loads an endpoint plugin only if VLLM_PLUGINS names it.
        from platform_plugins.engine.http_api import GuardedApi

        return [*stock(*args, **kwargs), GuardedApi()]

    @patch(LLMEngine, "add_request")
    def _(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
        # As the server does. A step would load it too, but an error there is fatal.
        adapter = kwargs.get("lora_request")
        key = adapter and (adapter.lora_int_id, adapter.lora_path)
        checked = vars(self).setdefault("checked_adapters", {None})
        is_on = self.vllm_config.lora_config and self.input_processor.options.runs(
            "preflight"
        )
        if is_on and key not in checked:
            self.add_lora(adapter)
            checked.add(key)
        return stock(self, *args, **kwargs)

    @patch(OutputProcessor, "process_outputs")
    def _(
        stock: Stock,
        self: Any,
        outputs: Iterable[EngineCoreOutput],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # In the `LLM` class, vLLM asserts that every pooling request has a vector.
        failure = None
        for output in outputs:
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
        # It reads each step's logprobs without asking whether the step failed.
        run = self._render_and_run_requests

        def run_checked(*args: Any, **kwargs: Any) -> Any:
            results = run(*args, **kwargs)
            for result in results:
                if result.outputs[0].finish_reason == "error":
                    raise GenerationError(str(result.outputs[0].stop_reason))
            return results

        with replaced(self, "_render_and_run_requests", run_checked):
            return stock(self, *args, **kwargs)
