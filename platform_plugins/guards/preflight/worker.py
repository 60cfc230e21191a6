"""Runs preflight around vLLM's loading of the model."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.v1.worker.gpu import model_runner

from platform_plugins.guards.base import WorkerPart
from platform_plugins.guards.held_model import language_model
from platform_plugins.guards.preflight import FINDINGS, canaries, naming, values
from platform_plugins.guards.preflight.adapters import checking_adapters
from platform_plugins.guards.team import Team
from platform_plugins.log import get_logger
from platform_plugins.mixing import mix_into, replaced
from platform_plugins.quantization.errors import CheckpointError

logger = get_logger(__name__)

_SHOWN = 5


class PreflightWorker(WorkerPart):
    @contextmanager
    def loading(self) -> Iterator[None]:
        stock = model_runner.get_model_loader

        def get_checked_loader(load_config: Any) -> Any:
            loader = stock(load_config)
            if hasattr(loader, "get_all_weights"):
                mix_into(loader, _CheckedLoader).team = self.team
            return loader

        load = self.config.load_config
        if not hasattr(stock(load), "get_all_weights"):
            self.obstacle = f"it does not read the {load.load_format} load format"
        with replaced(model_runner, "get_model_loader", get_checked_loader):
            yield

    def adding_adapter(self) -> AbstractContextManager[None]:
        if not self.config.lora_config:
            return super().adding_adapter()
        return checking_adapters(self.owner.lora_manager, self.options.enforcing)


@contextmanager
def _harmless() -> Iterator[None]:
    """A check that cannot run on some model must not stop that model from serving."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception:
        logger.exception("A preflight check could not run, and is left out.")


class _CheckedLoader(BaseModelLoader):
    team: Team

    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> Any:
        model = super().load_model(vllm_config, model_config, prefix)
        dtype = model_config.dtype
        with torch.inference_mode(), _harmless():
            for name in values.non_finite_packed_layers(model, dtype)[:1]:
                fault = self._blame(name, model, model_config)
                self._report(
                    fault or f"{name} has weights or scales that are not finite"
                )
            for name in values.zero_final_norms(model, language_model(model), dtype):
                self._report(f"the final norm, {name}.weight, is all zero")
            if model_config.runner_type == "generate":
                for name in values.zero_heads(model, dtype):
                    self._report(f"the output head, {name}.weight, is all zero")
        return model

    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        stock = model.load_weights

        def load_weights(tensors: Iterable[tuple[str, torch.Tensor]]) -> Any:
            names: list[str] = []
            planted = _plant(model, model_config)
            loaded = stock((names.append(n) or n, t) for n, t in tensors)  # type: ignore[func-returns-value]
            with _harmless():
                self._check(model, model_config, planted, names)
            return loaded

        with replaced(model, "load_weights", load_weights):
            super().load_weights(model, model_config)

    def _check(
        self,
        model: Any,
        model_config: ModelConfig,
        planted: list[canaries.Canary],
        names: list[str],
    ) -> None:
        try:
            suspects = values.unfit_parameters(model)
        finally:
            unfilled = [shard for canary in planted for shard in canary.collect()]
        missing = [naming.missing_name(shard, model, names) for shard in unfilled]
        if missing := [name for name in dict.fromkeys(missing) if name not in names]:
            more = len(missing) - _SHOWN
            shown = ", ".join(missing[:_SHOWN]) + f" and {more} more" * (more > 0)
            self._report(f"the checkpoint lacks {shown}")
        # Padding that nothing filled can hold NaN too, so the checkpoint has to agree.
        elif suspects and (fault := self._blame(suspects[0], model, model_config)):
            self._report(fault)
        elif unfilled:
            self._report(f"{unfilled[0].module} was never loaded")

    def _blame(self, name: str, model: Any, model_config: ModelConfig) -> str | None:
        if hasattr(self, "first_unfit_tensor"):
            return self.first_unfit_tensor(model_config)
        tensors = self.get_all_weights(model_config, model)
        return naming.blame(name, tensors, model_config.dtype)

    def _report(self, fault: str) -> None:
        if self.team.options.enforcing:
            raise CheckpointError(
                f"Preflight refuses this model, which could only answer with garbage: "
                f"{fault}. --no-preflight serves it anyway."
            )
        logger.warning("Preflight would refuse this model: %s.", fault)
        self.team.count(FINDINGS)


def _plant(model: Any, model_config: ModelConfig) -> list[canaries.Canary]:
    # A checkpoint that is served for its text may lack the encoders.
    language = language_model(model)
    prefix = next((n for n, module in model.named_modules() if module is language), "")
    return canaries.plant(language, prefix, model_config.runner_type == "generate")
