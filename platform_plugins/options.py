"""The options under `--additional-config '{"platform_plugins": {...}}'`."""

import difflib
import json
from collections.abc import Mapping
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from platform_plugins import envs
from platform_plugins.spelling import suggest

CONFIG_KEY = "platform_plugins"

REDUCTIONS = ("attention", "gemm", "allreduce", "logits", "state")
# Further down, ordinary values would lose their digits to float16's subnormals.
MAX_HEADROOM_SHIFT = 14


Mode = Literal["on", "observe", "off"]


class OptionError(ValueError):
    """An option is misspelt, or has a value that cannot be honoured."""


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    guards: Mode = Field(
        default="on",
        description="'observe' logs and counts what the guards would do, and "
        f"changes nothing. 'off' turns every guard off. {envs.GUARDS} sets the "
        "default.",
    )
    preflight: bool = Field(
        default=True,
        description="Refuse damaged weights and adapters, and a server that can answer "
        "nothing.",
    )
    headroom: bool = Field(
        default=True,
        description="Rescale a model whose activations would overflow float16.",
    )
    headroom_factors: dict[str, int] = Field(
        default={},
        description="The least that headroom rescales by, as a JSON object that "
        "another replica logged.",
    )
    sentinel: bool = Field(
        default=True,
        description="Never emit a token drawn from logits that are NaN, +inf or "
        "all equal.",
    )
    recovery: bool = Field(
        default=True,
        description="Recompute, trace and try to cure a request that the sentinel "
        "flags before failing it.",
    )
    runaway: bool = Field(
        default=True,
        description="End output that a grammar has trapped in whitespace or one token, "
        "and refuse grammars that take too much work.",
    )
    audit: bool = Field(
        default=True,
        description="Compare decoding and cached prefixes with a fresh prefill: at "
        "start-up, for output that looks wrong, and for a sample of the rest.",
    )
    audit_every_reply: bool = Field(
        default=False,
        description="Verify every answer before it ends, which also catches wrong "
        "text that reads fluently.",
    )
    audit_share: float = Field(
        default=0.005,
        ge=0,
        le=1,
        description="The share of a server's work that the audit's samples may add. "
        "With 0 the audit runs only at start-up.",
    )
    fp32_reduce: tuple[str, ...] = Field(
        default=("auto",),
        description="What to sum in fp32: 'auto' closes this chip's known holes; "
        f"'all'; 'none'; or a list out of {', '.join(REDUCTIONS)}. A list adds to "
        "'auto', or stands alone if 'none' is in it.",
    )
    attention_reduce_in_fp32: bool = Field(
        default=False, description="Adds 'attention' to fp32_reduce."
    )
    gemm_kernel: str | None = Field(
        default=None,
        description="A matmul kernel by name, in place of the automatic choice. "
        "`vllm-platform info` lists them.",
    )
    mmproj: str | None = Field(
        default=None,
        description="The vision encoder of a GGUF model, as a path or "
        "owner/name:file.gguf, in place of the one found beside the model.",
    )

    @field_validator("guards", mode="before")
    @classmethod
    def _spell_mode(cls, value: object) -> object:
        # YAML reads on and off as booleans.
        return ("off", "on")[value] if isinstance(value, bool) else value

    @field_validator("fp32_reduce", mode="before")
    @classmethod
    def _split_reductions(cls, value: object) -> object:
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, list | tuple):
            return value
        names = {
            name
            for item in items
            for name in str(item).lower().replace(",", " ").split()
        }
        known = {"auto", "all", "none", *REDUCTIONS}
        for name in sorted(names - known):
            raise ValueError(f"there is no {name!r}. {suggest(name, known)}")
        if "none" in names and names & {"auto", "all"}:
            raise ValueError("'none' contradicts 'auto' and 'all'")
        # Sorted, so that the same choice always gives the same compile cache key.
        return tuple(sorted(names or {"none"}))

    @field_validator("headroom_factors", mode="before")
    @classmethod
    def _parse_factors(cls, value: object) -> object:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    @field_validator("headroom_factors")
    @classmethod
    def _check_factors(cls, factors: dict[str, int]) -> dict[str, int]:
        for site, factor in factors.items():
            if not 1 <= factor <= 2**MAX_HEADROOM_SHIFT or factor.bit_count() != 1:
                raise ValueError(
                    f"{site!r} needs a power of two from 1 to {2**MAX_HEADROOM_SHIFT}"
                )
        return dict(sorted(factors.items()))

    @property
    def enforcing(self) -> bool:
        return self.guards == "on"

    @property
    def watches_requests(self) -> bool:
        return self.runs("audit") and (self.audit_share > 0 or self.audit_every_reply)

    def runs(self, guard: str) -> bool:
        """Whether the named guard is at work, enforcing or observing."""
        return self.guards != "off" and bool(getattr(self, guard, True))


def options_of(vllm_config: Any) -> Options:
    taken = getattr(vllm_config.device_config, CONFIG_KEY, None)
    return taken or read_options(vllm_config.additional_config)


def take_options(vllm_config: Any) -> None:
    """Moves them out of `additional_config`, where a host may forbid unknown keys.

    Every copy of the configuration shares its `device_config`, in workers too.
    """
    given = vllm_config.additional_config
    setattr(vllm_config.device_config, CONFIG_KEY, read_options(given))
    if isinstance(given, Mapping):
        vllm_config.additional_config = {k: given[k] for k in given if k != CONFIG_KEY}


def read_options(additional_config: object) -> Options:
    """Our options out of vLLM's `additional_config`, which others share."""
    if not isinstance(additional_config, Mapping):
        additional_config = {}
    _refuse_misspelt_key(additional_config)
    given = additional_config.get(CONFIG_KEY, {})
    if not isinstance(given, Mapping):
        raise OptionError(f"{CONFIG_KEY} must be a JSON object, not {given!r}.")
    try:
        return Options.model_validate({**_from_environment(), **given})
    except ValidationError as error:
        raise OptionError(" ".join(map(_explain, error.errors()))) from None


def _from_environment() -> dict[str, str]:
    if (mode := envs.requested_guards()) is None:
        return {}
    if mode not in get_args(Mode):
        hint = suggest(mode, get_args(Mode))
        raise OptionError(f"{envs.GUARDS} cannot be {mode!r}. {hint}")
    return {"guards": mode}


def _refuse_misspelt_key(additional_config: Mapping[Any, Any]) -> None:
    others = [str(key) for key in additional_config if key != CONFIG_KEY]
    # The cutoff is high because the other keys belong to other plugins.
    if close := difflib.get_close_matches(CONFIG_KEY, others, n=1, cutoff=0.85):
        raise OptionError(
            f"Unknown key {close[0]!r} in additional_config. "
            f"Did you mean {CONFIG_KEY!r}?"
        )


def _explain(problem: Mapping[str, Any]) -> str:
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        hint = suggest(name, Options.model_fields)
        return f"Unknown {CONFIG_KEY} option {name!r}. {hint}"
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return f"Bad value {problem['input']!r} for {CONFIG_KEY} option {name!r}: {reason}."
