"""The sentinel's verdict on a flagged row, and the words that the client gets."""

from dataclasses import dataclass
from typing import Any

from platform_plugins.guards.recovery import Diagnosis
from platform_plugins.kernels.row_scan import RowState, unpack_flag

CAUSES = ("nan", "inf", "all_masked", "parameters")

_SYMPTOMS = {
    RowState.NAN: "NaN",
    RowState.INF: "+inf",
    RowState.ALL_MASKED: "-inf for every token",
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
class Fault:
    """Why no token could be drawn from a row of logits."""

    state: RowState
    model_at_fault: bool
    diagnosis: Diagnosis | None = None

    @classmethod
    def from_flag(cls, flag: int) -> "Fault":
        from_model, after_parameters = unpack_flag(flag)
        if from_model is RowState.HEALTHY:
            return cls(after_parameters, model_at_fault=False)
        return cls(from_model, model_at_fault=True)

    @property
    def cause(self) -> str:
        """One of CAUSES."""
        return self.state.name.lower() if self.model_at_fault else "parameters"

    def explain(self, sampling_params: Any, position: int, dtype: str) -> str:
        """The error message. It names parameters but never quotes their values."""
        symptom = _SYMPTOMS[self.state]
        cause = self.diagnosis or _likely_cause(dtype)
        if sampling_params is None:
            return f"The model's pooled output was non-finite ({symptom}). {cause}"
        if not self.model_at_fault:
            names = ", ".join(_parameters_in_use(sampling_params))
            return (
                f"The request's sampling parameters ({names}) leave no token to "
                f"choose at output token {position}: they turn the model's finite "
                f"logits into {symptom}. Relax or remove them."
            )
        return (
            f"The model's logits were non-finite ({symptom}) at output token "
            f"{position}, so no token was emitted. {cause}"
        )


def _parameters_in_use(sampling_params: Any) -> list[str]:
    names = [
        name
        for name, neutral in _NEUTRAL_PARAMETERS.items()
        if getattr(sampling_params, name) not in (neutral, [], {})
    ]
    return names or ["temperature, or a custom logits processor"]


def _likely_cause(dtype: str) -> str:
    if dtype == "float16":
        return (
            "The usual cause is an overflow of float16, which ends at 65504: serve "
            "with --dtype bfloat16 or float32. Corrupt weights or a device fault "
            "can also cause it."
        )
    return (
        f"In {dtype} the usual causes are corrupt weights, a faulty kernel or a "
        "device fault."
    )
