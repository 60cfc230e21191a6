"""Calls the guards' parts from vLLM's worker and model runner."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import vllm.envs
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_inspection import collect_layer_backends
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from platform_plugins import __version__, reliance
from platform_plugins.engine.guarding.scheduler import (
    ORDERS,
    GuardedScheduler,
    Reporting,
    Status,
)
from platform_plugins.engine.guarding.worker_dispatcher import WorkerDispatcher
from platform_plugins.envs import key_compiled_code
from platform_plugins.guards import GUARDS
from platform_plugins.guards.base import Messages, SetupPart, WorkerPart
from platform_plugins.guards.dispatcher import (
    Dispatcher,
    describe,
    setup_dispatcher,
    why_off,
)
from platform_plugins.guards.shared.startup_errors import recording_startup_error
from platform_plugins.host import host
from platform_plugins.log import get_logger
from platform_plugins.mixing import Mixin, Stock, extends, mix_into, patch

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu_worker import Worker

logger = get_logger(__name__)

_BEHIND_RUST = (
    "The Rust front end carries neither their metrics nor their verdict on /health, "
    "and a 500 has its cause only in this log"
)


def guard_worker(worker: Worker) -> None:
    config, runner = worker.vllm_config, getattr(worker, "model_runner", None)
    lacks, scheduler = {}, config.scheduler_config.get_scheduler_cls()
    if not issubclass(scheduler, GuardedScheduler):
        foreign = f"{scheduler.__name__} does not extend vLLM's Scheduler"
        lacks["scheduler"] = reliance.broken("scheduler") or foreign
    if not extends(type(worker), "vllm.v1.worker.gpu_worker") or not extends(
        type(runner), "vllm.v1.worker.gpu.model_runner"
    ):
        lacks["worker"] = f"{type(worker).__name__} lacks vLLM's GPU worker or runner"
    elif why := reliance.broken("worker"):
        lacks["worker"] = why
    obstacles = {
        guard.name: lacks[role]
        for guard in GUARDS
        for role in lacks
        if getattr(guard, role) and role not in guard.optional_roles
    }
    worker.guards = WorkerDispatcher(
        config, runner, host().obstacles(config) | obstacles
    )
    key_compiled_code("OPTIONS", (__version__, worker.guards.options))
    if "worker" in lacks:
        _conclude(worker.guards, should_log=worker.rank == 0)
    else:
        mix_into(worker, GuardedWorker)
        mix_into(runner, GuardedRunner).guards = worker.guards
        for path in (path for guard in GUARDS for path in guard.worker_methods):
            setattr(worker, path.rpartition(":")[2], partial(_call_path, path, worker))


def _call_path(path: str, *args: Any) -> Any:
    """Imports it only now, since it may need what a guard that is off cannot have."""
    return resolve_name(path)(*args)


def _conclude(dispatcher: Dispatcher, should_log: bool) -> None:
    found = {
        name: part.obstacle for name, part in dispatcher.parts.items() if part.obstacle
    }
    dispatcher.off = why_off(dispatcher.options, dispatcher.off | found)
    for name, why in dispatcher.off.items():
        hook = SetupPart.check_can_be_off
        setup_dispatcher().call_part(name, hook, dispatcher.config, why)
    if should_log:
        log = logger.warning if dispatcher.off else logger.info
        states = describe(dispatcher.options, dispatcher.off)
        if vllm.envs.VLLM_USE_RUST_FRONTEND and dispatcher.options.guards != "off":
            log, states = logger.warning, f"{states}. {_BEHIND_RUST}"
        log("vllm-platform-plugins %s guards: %s.", __version__, states)


def _before_weights_change(guards: WorkerDispatcher) -> None:
    guards.call(WorkerPart.before_weights_change)
    guards.check_weights_are_free()


class GuardedWorker(Mixin):
    guards: WorkerDispatcher

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with recording_startup_error():
            with set_current_vllm_config(self.vllm_config):
                self.guards.call_together(WorkerPart.before_load)
            super().load_model(*args, **kwargs)

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_from_config(*args, **kwargs)
        self.guards.call(WorkerPart.cache_allocated)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        _before_weights_change(self.guards)
        super().reload_weights(*args, **kwargs)
        self.guards.call(WorkerPart.after_weights_change)

    def finish_weight_update(self, *args: Any, **kwargs: Any) -> Any:
        _before_weights_change(self.guards)
        result = super().finish_weight_update(*args, **kwargs)
        self.guards.call(WorkerPart.after_weights_change)
        return result

    def start_weight_update(self, *args: Any, **kwargs: Any) -> Any:
        _before_weights_change(self.guards)
        return super().start_weight_update(*args, **kwargs)

    def update_weights(self, *args: Any, **kwargs: Any) -> Any:
        _before_weights_change(self.guards)
        return super().update_weights(*args, **kwargs)

    def sleep(self, *args: Any, **kwargs: Any) -> Any:
        _before_weights_change(self.guards)
        return super().sleep(*args, **kwargs)

    def save_sharded_state(self, *args: Any, **kwargs: Any) -> Any:
        self.guards.call(WorkerPart.before_saving)
        self.guards.check_weights_are_free()
        return super().save_sharded_state(*args, **kwargs)

    def save_tensorized_model(self, *args: Any, **kwargs: Any) -> Any:
        self.guards.call(WorkerPart.before_saving)
        self.guards.check_weights_are_free()
        return super().save_tensorized_model(*args, **kwargs)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        try:
            with self.guards.enter(WorkerPart.around_add_lora):
                return bool(super().add_lora(lora_request))
        finally:  # or ranks whose hook did not fail would wait for this one
            self.guards.turn_off_failed()

    def execute_model(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        self.guards.check_can_serve()
        self.guards.call(WorkerPart.before_step, scheduler_output)
        return super().execute_model(scheduler_output, *args, **kwargs)


@dataclass(slots=True)
class ReportingOutput(ModelRunnerOutput):
    findings: Messages = field(default_factory=Messages)


class GuardedRunner(Mixin):
    guards: WorkerDispatcher

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with self.guards.enter(WorkerPart.around_load):
            super().load_model(*args, **kwargs)
        host().report_sums(self.vllm_config, self.get_model())
        key_compiled_code("KERNELS", collect_layer_backends(self.get_model()))
        self.guards.call_together(WorkerPart.loaded)
        if self.guards.parts and hasattr(self.get_model(), "load_weights"):
            # Training loops call the model's own method, from a worker extension.
            @patch(self.get_model(), "load_weights")
            def announce_change(stock: Stock, *args: Any, **kwargs: Any) -> Any:
                _before_weights_change(self.guards)
                return stock(*args, **kwargs)

        _conclude(
            self.guards, get_pp_group().is_last_rank and get_tp_group().is_first_rank
        )

    def execute_model(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        if (orders := getattr(scheduler_output, ORDERS, None)) is None:
            return super().execute_model(scheduler_output, *args, **kwargs)
        with self.guards.enter(WorkerPart.around_step, scheduler_output, orders):
            output = super().execute_model(scheduler_output, *args, **kwargs)
        if (reporting := orders.read(Reporting)) is None:
            return output
        findings = Messages()
        self.guards.failures |= reporting.failures
        if reporting.is_routine:
            self.guards.turn_off_failed()
        else:
            self.guards.call_together(WorkerPart.add_findings, orders, findings)
        findings.put(Status(dict(self.guards.off), self.guards.take_counts()))
        output = output or EMPTY_MODEL_RUNNER_OUTPUT
        stock = {f.name: getattr(output, f.name) for f in fields(ModelRunnerOutput)}
        return ReportingOutput(**stock, findings=findings)
