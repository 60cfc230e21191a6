"""The guards' part in vLLM's model runner."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu_worker import Worker

from platform_plugins import __version__
from platform_plugins.engine.diagnosis import Diagnostician, ReportingOutput
from platform_plugins.engine.float16 import refuse_float16
from platform_plugins.engine.headroom import HeadroomGuard
from platform_plugins.engine.held_model import HeldModel
from platform_plugins.engine.preflight import preflight, preflight_obstacle
from platform_plugins.engine.sampler import RowWatch, watch_samplers
from platform_plugins.engine.scheduler import ORDERS, GuardedScheduler
from platform_plugins.engine.worker import GuardedWorker
from platform_plugins.guards.recovery import Report
from platform_plugins.guards.status import describe, why_off
from platform_plugins.kernels.pools import zero_blocks
from platform_plugins.kernels.upload import upload
from platform_plugins.log import get_logger
from platform_plugins.mixing import mix_into
from platform_plugins.options import GUARDS, read_options

logger = get_logger(__name__)


def guard_runner(worker: Any) -> None:
    runner = getattr(worker, "model_runner", None)
    if isinstance(runner, GPUModelRunner):
        mix_into(runner, GuardedRunner)
        if isinstance(worker, Worker):
            mix_into(worker, GuardedWorker)
    else:
        logger.warning(
            "The guards are off: %s does not use vLLM's GPU model runner.",
            type(worker).__name__,
        )
        refuse_float16(worker.vllm_config.model_config, "the guards are off")


class GuardedRunner(GPUModelRunner):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        options = read_options(self.vllm_config.additional_config)
        with preflight(options) as findings:
            super().load_model(*args, **kwargs)
        current_platform.report_sums(self.vllm_config, self.get_model())
        model = HeldModel(self)
        self.headroom = HeadroomGuard(self.vllm_config, model)
        self.headroom.start()
        self._step_cache = model.step_cache
        self._settling: Iterator[None] | None = None
        self._diagnostician = Diagnostician(self.vllm_config, model, self.headroom)
        self.watch: RowWatch | None = None
        obstacles = {
            "preflight": preflight_obstacle(self.load_config),
            "headroom": self.headroom.obstacle if self.dtype == torch.float16 else None,
            "sentinel": self._sentinel_obstacle(),
        }
        off = why_off(options, obstacles)
        if "sentinel" not in off and self.sampler is not None:
            self.watch = watch_samplers(self, blank=options.enforcing)
        self.set_weights_real(self.load_config.load_format != "dummy")
        if self.is_last_pp_rank and get_tp_group().is_first_rank:
            log = logger.warning if off else logger.info
            log(
                "vllm-platform-plugins %s guards: %s.",
                __version__,
                describe(options, off),
            )
        self._report = Report(
            guards_on=tuple(guard for guard in GUARDS if guard not in off),
            preflight_findings=len(findings),
            headroom_sites=len(self.headroom.planned),
        )

    def set_weights_real(self, are_real: bool) -> None:
        """Dummy weights may well give flat logits."""
        self._has_real_weights = are_real
        if self.watch is not None:
            self.watch.flat = are_real

    def execute_model(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        self._diagnostician.forget(scheduler_output.finished_req_ids)
        step = partial(super().execute_model, scheduler_output, *args, **kwargs)
        if (orders := getattr(scheduler_output, ORDERS, None)) is None:
            return step()
        if orders.scrub:
            self._zero_states(sorted(orders.scrub))
        if orders.trace:
            with self._diagnostician.tracing(orders.trace):
                return step()
        if orders.diagnose is None:
            return step()
        output = step()
        report, self._report = self._report, Report()
        if orders.narrow_to is not None:
            report.outdates_cache = self.headroom.narrow(orders.narrow_to)
        for name in orders.diagnose:
            report.diagnoses[name] = self._diagnostician.diagnose(name, report)
        if orders.settle:
            self._settling = self._settling or self.headroom.settle()
            if next(self._settling, "done") == "done":
                self._settling = None
        report.settling = self._settling is not None
        report.has_real_weights = self._has_real_weights
        report.uncompiled = self._step_cache.is_stale
        return ReportingOutput.of(output or EMPTY_MODEL_RUNNER_OUTPUT, report)

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> InputBatch:
        batch = self._diagnostician.batch = super().prepare_inputs(*args, **kwargs)
        return batch

    def _zero_states(self, block_ids: list[int]) -> None:
        for layer in self.compilation_config.static_forward_context.values():
            if isinstance(layer, MambaBase):
                for states in layer.kv_cache:
                    zero_blocks(states, upload(block_ids, states.device))

    def update_requests(self, scheduler_output: SchedulerOutput) -> None:
        if self.kv_block_zeroer is None:  # which the worker has logged
            scheduler_output.new_block_ids_to_zero = None
        super().update_requests(scheduler_output)

    def _sentinel_obstacle(self) -> str | None:
        if not issubclass(self.scheduler_config.get_scheduler_cls(), GuardedScheduler):
            return "the custom scheduler does not extend vLLM's Scheduler"
        sampler = type(self.sampler)
        if self.sampler is None:
            return None
        if not issubclass(sampler, Sampler) or self.vllm_config.diffusion_config:
            return f"this model has its own sampler, {sampler.__name__}"
        return None
