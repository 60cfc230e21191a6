"""Limits on a request that vLLM lacks, or checks too late to protect the engine."""

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams, check_json_nesting
from vllm.v1.worker.gpu.sample import logit_bias

from platform_plugins.guards import grammar_limits


def check_request(params: object) -> None:
    if not isinstance(params, SamplingParams):
        return
    _check_length(params, "allowed_token_ids", logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS)
    _check_length(params, "logit_bias", logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS)
    if params.seed is not None and not -(2**63) <= params.seed < 2**63:
        raise VLLMValidationError(
            "seed must fit in a signed 64-bit integer.", parameter="seed"
        )
    if params.min_tokens:
        # The model's own end tokens are added after this check, so leave them room.
        _check_length(params, "stop_token_ids", logit_bias.MAX_NUM_STOP_TOKEN_IDS - 16)


def check_grammar(params: object) -> None:
    if (constraint := getattr(params, "structured_outputs", None)) is None:
        return
    # vLLM's limit on depth, before anything here recurses.
    check_json_nesting(constraint.json)
    check_json_nesting(constraint.structural_tag, structural_tag=True)
    for field in ("json", "regex", "choice", "grammar", "structural_tag"):
        value = getattr(constraint, field)
        if value and (why := grammar_limits.objection(field, value)):
            raise VLLMValidationError(
                f"structured_outputs.{field} {why}.", parameter="structured_outputs"
            )


def _check_length(params: SamplingParams, name: str, limit: int) -> None:
    length = len(getattr(params, name) or ())
    if length > limit:
        raise VLLMValidationError(
            f"{name} has {length} entries, but at most {limit} are supported.",
            parameter=name,
        )
