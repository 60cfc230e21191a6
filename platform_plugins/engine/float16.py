"""Lets headroom serve the models that vLLM refuses in float16, such as Gemma 3.

A patch, since vLLM refuses before a platform sees the configuration. `--dtype auto`
still avoids float16 for them. Delete it when a platform can vouch for a dtype.
"""

from vllm.config import ModelConfig, VllmConfig, model

from platform_plugins.options import read_options

_stock_check = model._check_valid_dtype


def defer_float16_refusal() -> None:
    model._check_valid_dtype = lambda model_type, dtype: None


def refuse_float16_without_headroom(vllm_config: VllmConfig) -> None:
    if not read_options(vllm_config.additional_config).enforces("headroom"):
        refuse_float16(vllm_config.model_config, "the options turn it off")
    speculation = vllm_config.speculative_config
    draft = speculation and speculation.draft_model_config
    if draft and draft is not speculation.target_model_config:
        refuse_float16(draft, "it is a draft model")


def refuse_float16(config: ModelConfig, why_no_headroom: str) -> None:
    """Raises vLLM's own refusal, if it has one for this model."""
    try:
        _stock_check(config.hf_config.model_type, config.dtype)
    except ValueError as error:
        raise ValueError(f"{error} Headroom cannot help: {why_no_headroom}.") from None
