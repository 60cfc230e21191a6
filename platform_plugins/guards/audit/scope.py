"""What the audit can expect of a configuration.

It holds decoding to a fresh prefill. Where the user has chosen something that makes the
two differ, it checks less, or is off: that difference is no fault.
"""

from typing import TYPE_CHECKING

import torch
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from platform_plugins.checks.agreement import ADDED, Standard
from platform_plugins.guards.audit.examination import longest_request
from platform_plugins.guards.shared import advice
from platform_plugins.guards.shared.ranks import gather

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_FEWEST_TOKENS = ADDED + 16
# They make up or carry something other than the model's own keys and values.
_ARTIFICIAL_CONNECTORS = ("DecodeBench", "PrefillBench", "ExampleHiddenStates")
# In any role, they leave alone a request that has no kv_transfer_params.
_ASKED_CONNECTORS = ("Nixl", "MooncakeConnector", "MooncakePull", "ExampleConnector")


class Scope:
    """All ranks build it together, so that they agree."""

    def __init__(self, runner: "GPUModelRunner") -> None:
        self._config = runner.vllm_config
        found = _has_logits_processors(runner), _is_bounded(runner), _rope_limit(runner)
        ranks = [item for stage in gather(found) for item in stage]
        has_processors, is_bounded, limits = zip(*ranks, strict=True)
        self._has_processors, self._is_bounded = any(has_processors), any(is_bounded)
        self.rope_limit: int | None = min(filter(None, limits), default=None)
        """Past this many tokens, RoPE follows the longest request in each step."""

    @property
    def longest(self) -> int:
        longest = longest_request(self._config)
        return min(longest, self.rope_limit or longest)

    @property
    def standard(self) -> Standard:
        config, model = self._config, self._config.model_config
        floor = 0.25 if model.dtype == torch.bfloat16 or model.quantization else 0.1
        # Some kernels prefill from the keys as they were before the cache rounded them.
        if has_narrow_cache(config):
            floor = 0.5
        speculation = config.speculative_config
        method = speculation and speculation.rejection_sample_method
        is_steered = self._has_processors or config.watermark_config
        return Standard(floor, not (is_steered or method in ("synthetic", "fly")))

    @property
    def why_unwatched(self) -> str | None:
        model = self._config.model_config
        if self.rope_limit:
            return "this model's RoPE follows the longest request in each step"
        if model.logprobs_mode.endswith("logits"):
            return f"--logprobs-mode {model.logprobs_mode} gives a prompt no logprobs"
        return None

    @property
    def obstacle(self) -> str | None:
        config, model = self._config, self._config.model_config
        if model.runner_type != "generate":  # nothing to do, which is not being off
            return None
        cache = config.cache_config.cache_dtype
        obstacles = {
            "the weights are dummies": config.load_config.load_format == "dummy",
            "its connector may serve only half of a request": (
                not _can_serve_alone(config.kv_transfer_config)
                or config.ec_transfer_config
                or config.is_mm_encoder_only
            ),
            "the model does not decode from text alone": (
                model.is_encoder_decoder or model.is_diffusion
            ),
            "data-parallel experts must all step together": (
                config.parallel_config.data_parallel_size > 1 and model.is_moe
            ),
            "this configuration cannot score a prompt": (
                config.cache_config.kv_sharing_fast_prefill
                or model.max_logprobs == 0
                or _has_adapted_head(config)
                or self.longest < _FEWEST_TOKENS
            ),
            "a logits processor changes the logprobs of output, and not of a prompt": (
                self._has_processors and model.logprobs_mode.startswith("processed")
            ),
            "--swa-bounded-replay approximates this model's prefill": self._is_bounded,
            f"a {cache} KV cache approximates the keys and values": (
                has_narrow_cache(config) and not cache.startswith(("fp8", "int8"))
            ),
        }
        return next((why for why, holds in obstacles.items() if holds), None)


def finer_setting(config: "VllmConfig", times: float) -> str | None:
    """The flag under which rounding errors would be this many times smaller."""
    if has_narrow_cache(config):
        return "--kv-cache-dtype auto"
    usable = advice.usable_dtypes(config)
    spacing = torch.finfo(config.model_config.dtype).eps
    for dtype in (torch.float16, torch.float32):
        if dtype in usable and torch.finfo(dtype).eps * times <= spacing:
            return f"--dtype {advice.name_of(dtype)}"
    return None


def has_narrow_cache(config: "VllmConfig") -> bool:
    return config.cache_config.cache_dtype not in ("auto", "float16", "bfloat16")


def _can_serve_alone(transfer: "KVTransferConfig | None") -> bool:
    if transfer is None:
        return True
    settings = [vars(transfer)]
    if transfer.kv_connector == "MultiConnector":
        settings = transfer.kv_connector_extra_config.get("connectors", [])
    for setting in settings:
        name, role = setting.get("kv_connector") or "", setting.get("kv_role")
        is_whole = role == "kv_both" or name.startswith(_ASKED_CONNECTORS)
        if name.startswith(_ARTIFICIAL_CONNECTORS) or not is_whole:
            return False
    return True


def _has_logits_processors(runner: "GPUModelRunner") -> bool:
    """Besides vLLM's own. A flag or an entry point can install them."""
    processors = getattr(runner.sampler, "logits_processors", ())
    modules = (type(processor).__module__ for processor in processors)
    has_others = any(not name.startswith("vllm.v1.worker.") for name in modules)
    return has_others or bool(runner.model_config.logits_processors)


def _is_bounded(runner: "GPUModelRunner") -> bool:
    layers = runner.compilation_config.static_forward_context.values()
    return any(getattr(layer, "bounded_replay", False) for layer in layers)


def _rope_limit(runner: "GPUModelRunner") -> int | None:
    """Transformers' rotary layers choose their frequencies anew in each call."""
    limits = []
    for module in runner.get_model().modules():
        if not hasattr(module, "original_max_seq_len"):
            continue
        kinds = str(getattr(module, "rope_type", ""))  # one for each kind of layer
        if "dynamic" in kinds:
            limits.append(module.original_max_seq_len)
        if "longrope" in kinds:
            rope = getattr(module.config, "rope_parameters", None) or {}
            limits.append(rope.get("original_max_position_embeddings") or 1)
    context = runner.model_config.max_model_len
    return min((limit for limit in limits if limit < context), default=None)


def _has_adapted_head(config: "VllmConfig") -> bool:
    try:
        if config.lora_config:
            config.lora_config.validate_prompt_logprobs(
                SamplingParams(prompt_logprobs=1)
            )
    except VLLMValidationError:
        return True
    return False
