"""The guards' part in vLLM's model runner."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import vllm.envs
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu_worker import Worker

from platform_plugins.engine.diagnosis import Diagnostician, ReportingOutput
from platform_plugins.engine.float16 import refuse_float16
from platform_plugins.engine.headroom import HeadroomGuard
from platform_plugins.engine.held_model import HeldModel
from platform_plugins.engine.preflight import preflight
from platform_plugins.engine.sampler import watch_samplers
from platform_plugins.engine.scheduler import ORDERS, GuardedScheduler
from platform_plugins.engine.worker import GuardedWorker
from platform_plugins.guards.recovery import Report
from platform_plugins.kernels.pools import zero_blocks
from platform_plugins.kernels.upload import upload
from platform_plugins.log import get_logger
from platform_plugins.mixing import mix_into
from platform_plugins.options import Options, read_options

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
        self._diagnostician = Diagnostician(model, self.headroom)
        self._report = Report(
            preflight_findings=len(findings), headroom_sites=len(self.headroom.planned)
        )
        self._start_sentinel(options)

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
        for request_id in orders.diagnose:
            report.diagnoses[request_id] = self._diagnostician.diagnose(request_id)
        if orders.settle:
            self._settling = self._settling or self.headroom.settle()
            if next(self._settling, "done") == "done":
                self._settling = None
        report.settling = self._settling is not None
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

    def _start_sentinel(self, options: Options) -> None:
        if self.sampler is None:  # a pooling model, or not the last pipeline stage
            return
        if not options.runs("sentinel"):
            logger.warning("The sentinel is off, as the options ask.")
        elif obstacle := self._sentinel_obstacle():
            logger.warning("The sentinel is off: %s.", obstacle)
        else:
            watch_samplers(self, blank=options.enforcing)
            logger.info(
                "The sentinel is %s.", "on" if options.enforcing else "observing"
            )

    def update_requests(self, scheduler_output: SchedulerOutput) -> None:
        if self.kv_block_zeroer is None:  # which the worker has logged
            scheduler_output.new_block_ids_to_zero = None
        super().update_requests(scheduler_output)

    def _sentinel_obstacle(self) -> str | None:
        if vllm.envs.VLLM_RAISE_ON_LOGIT_NANS:
            return "VLLM_RAISE_ON_LOGIT_NANS asks vLLM to stop the engine instead"
        if not issubclass(self.scheduler_config.get_scheduler_cls(), GuardedScheduler):
            return "the custom scheduler does not extend vLLM's Scheduler"
        sampler = type(self.sampler)
        if not issubclass(sampler, Sampler) or self.vllm_config.diffusion_config:
            return f"this model has its own sampler, {sampler.__name__}"
        return None
