"""Why a request's numbers failed, and what its client and the log are told."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from platform_plugins.guards.shared import advice
from platform_plugins.kernels.row_scan import RowState, unpack_flag
from platform_plugins.log import get_logger

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams

logger = get_logger(__name__)

_SYMPTOMS = {
    RowState.NAN: "non-finite (NaN)",
    RowState.INF: "non-finite (+inf)",
    RowState.ALL_MASKED: "non-finite (-inf for every token)",
    RowState.FLAT: "flat (all equal)",
}

# Each parameter that can remove a token or change its logit, with its neutral value.
_NEUTRAL_PARAMETERS = {
    "allowed_token_ids": None,
    "bad_words": None,
    "logit_bias": None,
    "structured_outputs": None,
    "min_tokens": 0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "thinking_token_budget": None,
}


@dataclass(frozen=True)
class Diagnosis:
    advice: str
    where: str | None = None
    """The first bad value and its layer. None if the layers had none."""
    kernel: str | None = None
    widening: dict[str, int] = field(default_factory=dict)
    """What is now in effect to cure it."""
    is_overflow: bool = False
    """Of float16, which is the model's doing and not a kernel's."""

    def __str__(self) -> str:
        if self.where is None:
            return self.advice
        kernel = f" (kernel {self.kernel})" if self.kernel else ""
        return f"The first bad value was {self.where}{kernel}. {self.advice}".rstrip()


@dataclass(frozen=True)
class Fault:
    """Why no token could be drawn from a row of logits."""

    state: RowState
    model_at_fault: bool
    in_prompt: bool = False
    """Whether it is in the prompt's logprobs."""
    diagnosis: Diagnosis | None = None

    @classmethod
    def from_flag(cls, flag: int) -> Fault:
        from_model, after_parameters = unpack_flag(flag)
        if from_model is RowState.HEALTHY:
            return cls(after_parameters, model_at_fault=False)
        return cls(from_model, model_at_fault=True)

    @property
    def cause(self) -> str:
        """The label of its counters."""
        return self.state.name.lower() if self.model_at_fault else "parameters"

    @property
    def may_be_infinite(self) -> bool:
        # An infinite logit makes a prompt's logprobs NaN.
        is_hidden = self.in_prompt and self.state is RowState.NAN
        return is_hidden or self.state in (RowState.INF, RowState.ALL_MASKED)

    def explain(self, request: Request, config: VllmConfig) -> str:
        """The error message. It names parameters but never quotes their values."""
        symptom, position = _SYMPTOMS[self.state], request.num_output_tokens + 1
        if not self.model_at_fault:
            names = ", ".join(parameters_in_use(request.sampling_params))
            names = names or "temperature, or a custom logits processor"
            return (
                f"The request's sampling parameters ({names}) leave no token to "
                f"choose at output token {position}: they make the model's finite "
                f"logits {symptom}. Relax or remove them."
            )
        cause = self._cause(request, config)
        if request.sampling_params is None:
            return f"The model's pooled output was {symptom}. {cause}"
        place = "in the prompt" if self.in_prompt else f"at output token {position}"
        what = f"The model's logits were {symptom} {place}"
        return f"{what}, so no token was emitted. {cause}"

    def _cause(self, request: Request, config: VllmConfig) -> str:
        found = self.diagnosis
        if own := _own_values(request):
            where = (
                f"The first bad value was {found.where}. "
                if found and found.where
                else ""
            )
            return f"{where}That may come from the request's {own}: try without."
        if found is not None:
            return str(found)
        if self.state is RowState.FLAT:
            return advice.DAMAGED_WEIGHTS
        return advice.untraced(config)


class OwnRequest(Request):
    """A guard's. Its faults are kept for that guard, and stay out of the log and the
    counters."""

    is_guards_own = True
    is_traced = False
    """Whether recovery looks for the cause of its faults."""
    may_widen = False
    """Whether headroom may then change the model to cure them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.faults: list[tuple[Fault, str]] = []


def takes_output(request: Request) -> bool:
    """False if vLLM will drop what the step being read has for it."""
    is_dropped = request.drop_stale_output and request.num_stale_output_tokens > 0
    return not (is_dropped or request.is_finished())


def fail_request(scheduler: Scheduler, request: Request, fault: Fault) -> None:
    level = logging.ERROR if fault.model_at_fault else logging.WARNING
    config = scheduler.vllm_config
    message = log_fault("The sentinel fails", request, fault, config, level)
    scheduler.fail_request(request, fault.cause, message)


def log_fault(
    action: str,
    request: Request,
    fault: Fault,
    config: VllmConfig,
    level: int = logging.WARNING,
) -> str:
    """Returns the message for its client."""
    message = fault.explain(request, config)
    if isinstance(request, OwnRequest):
        request.faults.append((fault, message))
    else:
        # %r, because a client can choose part of its request id.
        logger.log(level, "%s request %r. %s", action, request.request_id, message)
    return message


def _own_values(request: Request) -> str | None:
    if request.lora_request is not None:
        return f"adapter {request.lora_request.lora_name!r}"
    return None if request.prompt_embeds is None else "prompt_embeds"


def parameters_in_use(sampling_params: SamplingParams) -> list[str]:
    return [
        name
        for name, neutral in _NEUTRAL_PARAMETERS.items()
        if getattr(sampling_params, name) not in (neutral, [], {})
    ]
