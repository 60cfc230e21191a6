"""Headroom in a worker: when it applies, what it logs, and what it outdates."""

import json
import random
import time
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.tokenizers import cached_tokenizer_from_config

from platform_plugins.engine.float16 import refuse_float16
from platform_plugins.engine.held_model import HeldModel
from platform_plugins.engine.hybrid import has_gated_delta_layers
from platform_plugins.guards.headroom import calibration
from platform_plugins.guards.headroom.keeper import Headroom
from platform_plugins.guards.headroom.peaks import Peak
from platform_plugins.guards.headroom.planning import NoHeadroom
from platform_plugins.guards.headroom.structure import STREAM, Plan, widest
from platform_plugins.log import get_logger
from platform_plugins.options import OptionError, read_options

logger = get_logger(__name__)


class HeadroomGuard:
    def __init__(self, vllm_config: VllmConfig, model: HeldModel) -> None:
        self._config, self._model = vllm_config, model
        self._options = read_options(vllm_config.additional_config)
        self.keeper: Headroom | None = None
        """None where headroom is off."""
        self.planned: Plan = {}
        """At load, even if only observed."""
        self.obstacle = _why_skipped(vllm_config)
        """Why headroom is off, or could not help at load."""
        self._lifted: Plan | None = None

    def start(self) -> None:
        """Call it before anything is compiled."""
        self._plan_at_load()
        if self.obstacle:
            refuse_float16(self._config.model_config, self.obstacle)
        self._model.step_cache.build_for(self._constants())

    def _plan_at_load(self) -> None:
        given = self._options.headroom_shifts
        if self.obstacle and given and self._options.runs("headroom"):
            raise OptionError(f"--headroom-factors cannot apply: {self.obstacle}.")
        if self.obstacle:
            return
        started = time.monotonic()
        try:
            keeper = self.keeper = self.new_keeper()
            keeper.calibrate(given)
        except NoHeadroom as why:
            if given:
                raise OptionError(f"--headroom-factors cannot apply: {why}.") from None
            self.obstacle = str(why)
            logger.warning("Headroom leaves the model as it is: %s.", why)
        except Exception as error:
            if given:
                raise
            self.keeper, self.obstacle = None, f"its calibration failed ({error})"
            logger.exception("Headroom leaves the model as it is: %s.", self.obstacle)
        else:
            self._keep(keeper, time.monotonic() - started)
        if not self._options.enforcing:
            self.keeper = None

    def new_keeper(self) -> Headroom:
        cache_dtype = self._config.cache_config.cache_dtype
        return Headroom(
            self._model,
            calibration_tokens(self._config),
            # A quantized cache has a range and scales of its own.
            move_cache=cache_dtype in ("auto", "float16"),
            barred=_barred_sites(self._config),
        )

    def widen(self, bad: Peak) -> bool:
        """Returns whether cached keys and values are outdated. Raises `NoHeadroom`."""
        if (keeper := self.keeper) is None:
            raise NoHeadroom(self.obstacle or "headroom is off")
        try:
            keeper.widen(bad)
        except NoHeadroom:
            raise
        except Exception as error:
            logger.exception(
                "Headroom could not check a wider plan, and keeps the old."
            )
            raise NoHeadroom("its check of a wider plan failed to run") from error
        self._model.step_cache.invalidate(self._constants())
        logger.warning("Headroom is widened. %s", _as_flag(keeper.plan))
        return keeper.moves_cache(bad.site or "")

    @torch.inference_mode()
    def narrow(self, widenings: Plan) -> bool:
        """Undoes all others. Returns whether cached keys and values are outdated."""
        keeper, plan = self.keeper, widest(self.planned, widenings)
        assert keeper is not None
        before = keeper.plan if self._lifted is None else self._lifted
        if self._lifted is None:
            keeper.apply(plan)
            self._model.step_cache.invalidate(self._constants())
        else:
            self._lifted = plan
        logger.warning(
            "Headroom undoes a widening that cured nothing. %s", _as_flag(plan)
        )
        changed = [site for site in sorted(before) if before[site] != plan.get(site)]
        return any(map(keeper.moves_cache, changed))

    @torch.inference_mode()
    def settle(self) -> Iterator[None]:
        """Folds the plan into the weights, and gets the model's speed back."""
        if self.keeper is None:
            return
        if self._lifted is not None:
            self.keeper.apply(self._lifted)
            self._lifted = None
        self.keeper.fold()
        self._model.step_cache.invalidate(self._constants())
        yield from self._model.step_cache.recapture()

    @torch.inference_mode()
    def lift(self) -> None:
        """Puts the checkpoint's own weights back, until `reapply`."""
        if self.keeper is not None and self.keeper.plan:
            self._lifted = self.keeper.restore()

    def reapply(self) -> None:
        if self._lifted is not None:
            for _ in self.settle():
                pass

    def refuse_saving(self) -> None:
        if self.keeper is not None and self.keeper.plan:
            raise RuntimeError(
                "Headroom has rescaled this model's weights, which would be wrong "
                "anywhere else. Save it from a server with --no-headroom."
            )

    def _keep(self, keeper: Headroom, seconds: float) -> None:
        self.planned = keeper.plan
        if not keeper.plan:
            logger.info("Headroom finds room to spare, in %.1f s.", seconds)
            return
        assert keeper.highest is not None
        logger.warning(
            "Headroom %s the model, whose values reach %.3g in %s. %s",
            "rescales" if self._options.enforcing else "would rescale",
            keeper.highest.value,
            keeper.highest,
            _as_flag(keeper.plan),
        )
        keeper.fold() if self._options.enforcing else keeper.apply({})

    def _constants(self) -> object:
        """What compiled code holds of the plan, on every rank."""
        baked = self.keeper.baked if self.keeper else []
        return self._model.gather([(i, x) for i, x in enumerate(baked) if x])


def calibration_tokens(vllm_config: VllmConfig) -> list[int]:
    model = vllm_config.model_config
    limit = min(
        calibration.MAX_TOKENS,
        model.max_model_len,
        vllm_config.scheduler_config.max_num_batched_tokens,
    )
    vocabulary = range(model.get_vocab_size())
    if (tokenizer := cached_tokenizer_from_config(model)) is None:
        return random.Random(0).choices(vocabulary, k=limit)
    return [t for t in tokenizer.encode(calibration.TEXT) if t in vocabulary][:limit]


def _as_flag(plan: Plan) -> str:
    factors = json.dumps({site: 2**shift for site, shift in sorted(plan.items())})
    return f"Replicas agree with: --headroom-factors '{factors}'"


def _why_skipped(vllm_config: VllmConfig) -> str | None:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    load_format = str(vllm_config.load_config.load_format)
    reasons = {
        "the options turn it off": not read_options(vllm_config.additional_config).runs(
            "headroom"
        ),
        "only float16 needs it": model.dtype != torch.float16,
        "the worker has only an encoder": vllm_config.is_mm_encoder_only,
        "the weights are dummies": load_format == "dummy",
        "the weights are shared with other processes": "ipc" in load_format,
        "the weights are offloaded": _offloads(vllm_config.offload_config),
        "a KV connector shares the cache": vllm_config.kv_transfer_config,
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        return reason
    ranks_step_together = (
        (parallel.data_parallel_size > 1 and model.is_moe)
        or parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1
    )
    if ranks_step_together:
        return "it cannot calibrate under context or data-parallel experts"
    return why_unrecognised(vllm_config)


def why_unrecognised(vllm_config: VllmConfig) -> str | None:
    """Why the model cannot run outside one of vLLM's steps, if it cannot."""
    model = vllm_config.model_config
    if model.is_encoder_decoder or vllm_config.diffusion_config:
        return "it does not recognise this kind of model"
    has_state = model.is_hybrid or model.is_attention_free
    if model.use_mla or (has_state and not has_gated_delta_layers(model)):
        return "it does not recognise MLA, or this kind of state-space layer"
    if vllm_config.parallel_config.pipeline_parallel_size > 1:
        return None  # what follows could differ between stages, which have to agree
    for layer in vllm_config.compilation_config.static_forward_context.values():
        if calibration.is_gated_delta(layer):
            continue
        if isinstance(layer, AttentionLayerBase) and (
            not isinstance(layer, Attention) or layer.kv_sharing_target_layer_name
        ):
            return f"it does not recognise this model's {type(layer).__name__}"
    return None


def _offloads(config: Any) -> bool:
    return bool(config.uva.cpu_offload_gb or config.prefetch.offload_group_size)


def _barred_sites(vllm_config: VllmConfig) -> dict[str, str]:
    barred = {}
    speculation = vllm_config.speculative_config
    if speculation is not None and speculation.uses_target_hidden_states:
        barred[STREAM] = "the draft model reads it"
    model = vllm_config.model_config
    if model.supports_multimodal_inputs and _has_deepstack(model.hf_config.to_dict()):
        barred[STREAM] = "image features join it between the layers"
    if vllm_config.lora_config is not None:
        barred["inner"] = "LoRA adapters add to the experts' projections"
    return barred


def _has_deepstack(config: dict[str, Any]) -> bool:
    """Qwen3.5 has the setting too, with no layers in it."""
    return any(
        _has_deepstack(value)
        if isinstance(value, dict)
        else "deepstack" in key and value
        for key, value in config.items()
        if isinstance(key, str)
    )
