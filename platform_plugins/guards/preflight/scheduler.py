"""An engine is ready only once it has answered a prompt, and has its weights."""

from __future__ import annotations

import uuid
from itertools import count
from typing import TYPE_CHECKING

from vllm import PoolingParams
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.request import RequestStatus

from platform_plugins.guards.base import Messages, SchedulerPart
from platform_plugins.guards.preflight import FINDINGS, readiness
from platform_plugins.guards.preflight.setup import notes_of
from platform_plugins.guards.preflight.waking import WakeCheck, WeightsFault
from platform_plugins.guards.shared import harmless_prompts
from platform_plugins.guards.shared.fault import OwnRequest
from platform_plugins.guards.shared.stepping import step_until_idle
from platform_plugins.log import get_logger

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.request import Request

    from platform_plugins.folders.turns import TurnEnd

logger = get_logger(__name__)

# Enough for recovery to widen every layer of a large model.
_MOST_STEPS = 5000
_ANSWERED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class _HarmlessRequest(OwnRequest):
    """It fails only where a client's would."""

    is_traced = may_widen = True


class PreflightScheduler(SchedulerPart):
    _wake_check: WakeCheck | None = None
    _turn_end: TurnEnd | None = None

    def before_serving(self, engine: EngineCore) -> None:
        notes = notes_of(self.config)
        notes.check_tokenizer()  # for a config that no EngineArgs made
        self._turn_end = notes.turn_end
        if notes.num_findings:
            self.dispatcher.count(FINDINGS, amount=notes.num_findings)
        if self.options.enforcing:
            self._wake_check = WakeCheck(engine)

    def request_added(self, request: Request) -> None:
        end, params = self._turn_end, request.sampling_params
        if end is None or params is None or isinstance(request, OwnRequest):
            return
        if end.applies_to(request.prompt_token_ids or []):
            params.all_stop_token_ids.add(end.token)  # which min_tokens holds back
            if not params.ignore_eos:
                params._stop_token_ids_set |= {end.token}

    def after_wake(self) -> None:
        if self._wake_check:
            self._wake_check.note_wake()

    def before_worker_call(self, method: object) -> None:
        if self._wake_check:
            self._wake_check.note_worker_call()

    def wants_report(self) -> bool:
        return self._wake_check is not None and self._wake_check.is_due()

    def add_report_orders(self, orders: Messages) -> None:
        if self._wake_check and self._wake_check.is_due():
            orders.put(self._wake_check.order())

    def take_report(self, orders: Messages, findings: Messages) -> None:
        if self._wake_check and (found := findings.read(WeightsFault)):
            self._wake_check.conclude(found.fault)

    def check_readiness(self, engine: EngineCore) -> None:
        if not self.options.enforcing or "sentinel" in self.dispatcher.off:
            return
        config = self.config
        if not (readiness.takes_a_prompt(config) and readiness.engine_sends_it(config)):
            return
        if task := harmless_prompts.text_task(engine.get_supported_tasks()):
            self._check(engine, task)

    def _check(self, engine: EngineCore, task: str) -> None:
        failures, embeddings = [], []
        for tokens in self._prompts():
            request = self._request(engine, task, tokens)
            outputs = self._run(engine, request)
            if request.status in _ANSWERED and task != "embed":
                readiness.conclude(None)
                return
            if request.status in _ANSWERED:
                embeddings.append(outputs[-1].pooling_output)
            elif request.status == RequestStatus.FINISHED_ERROR and request.faults:
                fault, message = request.faults[-1]
                if fault.model_at_fault:
                    failures.append(message)
        if embeddings:
            readiness.conclude(harmless_prompts.why_constant(embeddings))
        elif len(failures) == len(harmless_prompts.TEXTS):
            readiness.conclude(failures[0])
        else:
            logger.warning("Preflight's own prompt could not run, and is left out.")

    def _prompts(self) -> list[list[int]]:
        model = self.config.model_config
        prompts = list(harmless_prompts.TOKENS)
        if (tokenizer := cached_tokenizer_from_config(model)) is not None:
            prompts = [tokenizer.encode(text) for text in harmless_prompts.TEXTS]
        step = self.config.scheduler_config.max_num_batched_tokens
        room = max(0, min(model.max_model_len - 2, step // 2))
        vocab_size = model.get_vocab_size()
        fitting = [p[:room] for p in prompts if p[:room] and max(p) < vocab_size]
        # Cut short, the two may be the same.
        return [list(prompt) for prompt in dict.fromkeys(map(tuple, fitting))]

    def _request(self, engine: EngineCore, task: str, tokens: list[int]) -> OwnRequest:
        sampling, pooling = None, None
        if task == "generate":
            sampling = harmless_prompts.sampling_params()
        else:
            pooling = PoolingParams(task=task)
            pooling.verify(self.config.model_config)  # which fills in its defaults
        name = f"preflight-{uuid.uuid4().hex}"
        hasher = engine.request_block_hasher
        return _HarmlessRequest(
            name, tokens, sampling, pooling, cache_salt=name, block_hasher=hasher
        )

    def _run(self, engine: EngineCore, request: OwnRequest) -> list[EngineCoreOutput]:
        self.scheduler.add_request(request)
        steps = count()
        outputs = step_until_idle(engine, lambda: next(steps) >= _MOST_STEPS)
        name = request.request_id
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
        step_until_idle(engine, lambda: False)
        # vLLM's own metrics count only its users' requests.
        self.scheduler.kv_cache_manager.make_prefix_cache_stats()
        return [output for output in outputs if output.request_id == name]
