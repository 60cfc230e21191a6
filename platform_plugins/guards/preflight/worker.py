"""Runs preflight as a model loads, and again whenever its weights have changed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor import model_loader
from vllm.v1.worker.gpu import model_runner

from platform_plugins.guards.base import Messages, WorkerPart
from platform_plugins.guards.preflight import FINDINGS, values
from platform_plugins.guards.preflight.adapters import checking_adapters
from platform_plugins.guards.preflight.findings import harmless
from platform_plugins.guards.preflight.loader import CheckedLoader, report
from platform_plugins.guards.preflight.waking import CheckWeights, WeightsFault
from platform_plugins.guards.shared.ranks import gather
from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, mix_into, replaced
from platform_plugins.quantization.gguf.loader import GgufLoader

if TYPE_CHECKING:
    from vllm.config import LoadConfig
    from vllm.v1.core.sched.output import SchedulerOutput

logger = get_logger(__name__)

# Others may fill the model in ways that preflight would take for a fault.
_READ_LOADERS = (model_loader.DefaultModelLoader, GgufLoader)


class PreflightWorker(WorkerPart):
    _is_due = False

    @contextmanager
    def around_load(self) -> Iterator[None]:
        load, stock = self.config.load_config, model_loader.get_model_loader
        if not issubclass(model_loader.get_model_loader_cls(load), _READ_LOADERS):
            self.obstacle = f"it does not read the {load.load_format} load format"
        # The runner loads the target, and `model_loader.get_model` any draft.
        with (
            replaced(
                model_runner,
                "get_model_loader",
                partial(self._checked, model_runner.get_model_loader, False),
            ),
            replaced(
                model_loader, "get_model_loader", partial(self._checked, stock, True)
            ),
        ):
            yield

    def loaded(self) -> None:
        self._tables = values.computed_tables(self.runner.get_model())

    def around_add_lora(self) -> AbstractContextManager[None]:
        if not self.config.lora_config:
            return super().around_add_lora()
        return checking_adapters(self.runner.lora_manager, self.config)

    def before_weights_change(self) -> None:
        self._is_due = not self.obstacle

    def after_weights_change(self) -> None:
        if not self.obstacle and (fault := self._check_again()):
            report(self.dispatcher, fault, "the new weights")

    def before_step(self, step: SchedulerOutput) -> None:
        if self._is_due and step.total_num_scheduled_tokens:
            self._is_due = False
            if fault := self._check_again():  # raising here would end the engine
                logger.error("Preflight finds that requests will fail: %s.", fault)
                self.dispatcher.count(FINDINGS)

    def add_findings(self, orders: Messages, findings: Messages) -> None:
        if CheckWeights in orders:
            ours = None if self.obstacle else self._check_again()
            faults = [fault for stage in gather(ours) for fault in stage if fault]
            findings.put(WeightsFault(faults[0] if faults else None))

    @torch.inference_mode()
    def _check_again(self) -> str | None:
        model, model_config = self.runner.get_model(), self.config.model_config
        with harmless():
            for name, (module, leaf, original) in self._tables.items():
                if values.is_lost(table := getattr(module, leaf)):
                    self.dispatcher.count(FINDINGS)
                    action = "restores" if self.options.enforcing else "would restore"
                    logger.warning("Preflight %s %s, which was lost.", action, name)
                    if self.options.enforcing:
                        table.copy_(original)
            return next(values.faults_while_serving(model, model_config), None)
        return None

    def _checked(self, stock: Stock, is_draft: bool, load_config: LoadConfig) -> Any:
        loader = stock(load_config)
        is_known = not is_draft or self.config.speculative_config
        if is_known and isinstance(loader, _READ_LOADERS):
            mix_into(loader, CheckedLoader)
            loader.dispatcher, loader.is_draft = self.dispatcher, is_draft
        return loader
