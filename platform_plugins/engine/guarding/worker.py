"""Calls the guards' parts from vLLM's worker and model runner."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from typing import Any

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
from platform_plugins.envs import key_compiled_code
from platform_plugins.guards import GUARDS
from platform_plugins.guards.base import Mail
from platform_plugins.guards.headroom.float16 import do_without_headroom
from platform_plugins.guards.last_words import keeping_last_words
from platform_plugins.guards.team import Team, describe, why_off
from platform_plugins.host import host
from platform_plugins.log import get_logger
from platform_plugins.mixing import Mixin, Stock, extends, mix_into, patch

logger = get_logger(__name__)


def guard_worker(worker: Any) -> None:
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
        g.name: lacks[role] for g in GUARDS for role in lacks if getattr(g, role)
    }
    worker.guards = Team("worker", config, runner, host().obstacles(config) | obstacles)
    key_compiled_code("OPTIONS", (__version__, worker.guards.options))
    if "worker" in lacks:
        _conclude(worker.guards, is_spokesman=worker.rank == 0)
    else:
        mix_into(worker, GuardedWorker)
        mix_into(runner, GuardedRunner).guards = worker.guards


def _conclude(team: Team, is_spokesman: bool) -> None:
    found = {name: part.obstacle for name, part in team.parts.items() if part.obstacle}
    team.off = why_off(team.options, team.off | found)
    if "headroom" in team.off:
        do_without_headroom(team.config, team.off["headroom"])
    if is_spokesman:
        log = logger.warning if team.off else logger.info
        states = describe(team.options, team.off)
        log("vllm-platform-plugins %s guards: %s.", __version__, states)


def _call(team: Team, hook: str, *args: Any) -> None:
    for part in team.parts.values():
        getattr(part, hook)(*args)


def _enter(team: Team, hook: str, *args: Any) -> ExitStack:
    with ExitStack() as stack:
        for part in team.parts.values():
            stack.enter_context(getattr(part, hook)(*args))
        return stack.pop_all()


def _after(*hooks: str, name: str) -> Callable[..., Any]:
    def method(self: "GuardedWorker", *args: Any, **kwargs: Any) -> Any:
        for hook in hooks:
            _call(self.guards, hook)
        return getattr(super(GuardedWorker, self), name)(*args, **kwargs)

    return method


class GuardedWorker(Mixin):
    start_weight_update = _after("before_weights_change", name="start_weight_update")
    update_weights = _after("before_weights_change", name="update_weights")
    sleep = _after("before_weights_change", name="sleep")
    save_sharded_state = _after("before_saving", name="save_sharded_state")
    save_tensorized_model = _after("before_saving", name="save_tensorized_model")

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with keeping_last_words():
            super().load_model(*args, **kwargs)

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_from_config(*args, **kwargs)
        _call(self.guards, "cache_allocated")

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        _call(self.guards, "before_weights_change")
        super().reload_weights(*args, **kwargs)
        _call(self.guards, "after_weights_change")

    def finish_weight_update(self, *args: Any, **kwargs: Any) -> Any:
        _call(self.guards, "before_weights_change")
        result = super().finish_weight_update(*args, **kwargs)
        _call(self.guards, "after_weights_change")
        return result

    def survey_peaks(self, *texts: str) -> str:
        """The doctor calls this through /collective_rpc."""
        from platform_plugins.guards.headroom.survey import survey

        return json.dumps(survey(self, texts))

    def add_lora(self, lora_request: Any) -> bool:
        with _enter(self.guards, "adding_adapter"):
            return bool(super().add_lora(lora_request))

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        _call(self.guards, "before_step", scheduler_output)
        return super().execute_model(scheduler_output, *args, **kwargs)


@dataclass(slots=True)
class ReportingOutput(ModelRunnerOutput):
    findings: Mail = field(default_factory=Mail)


class GuardedRunner(Mixin):
    guards: Team

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with _enter(self.guards, "loading"):
            super().load_model(*args, **kwargs)
        host().report_sums(self.vllm_config, self.get_model())
        key_compiled_code("KERNELS", collect_layer_backends(self.get_model()))
        _call(self.guards, "loaded")
        if self.guards.parts and hasattr(self.get_model(), "load_weights"):
            # Training loops call the model's own method, from a worker extension.
            @patch(self.get_model(), "load_weights")
            def _(stock: Stock, *args: Any, **kwargs: Any) -> Any:
                _call(self.guards, "before_weights_change")
                return stock(*args, **kwargs)

        _conclude(
            self.guards, get_pp_group().is_last_rank and get_tp_group().is_first_rank
        )

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if (orders := getattr(scheduler_output, ORDERS, None)) is None:
            return super().execute_model(scheduler_output, *args, **kwargs)
        with _enter(self.guards, "obeying", scheduler_output, orders):
            output = super().execute_model(scheduler_output, *args, **kwargs)
        if Reporting not in orders:
            return output
        _call(self.guards, "report", orders, findings := Mail())
        guards_on = [
            guard.name for guard in GUARDS if guard.name not in self.guards.off
        ]
        findings.put(Status(guards_on, self.guards.take_counts()))
        output = output or EMPTY_MODEL_RUNNER_OUTPUT
        stock = {f.name: getattr(output, f.name) for f in fields(ModelRunnerOutput)}
        return ReportingOutput(**stock, findings=findings)
