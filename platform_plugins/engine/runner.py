"""The guards' part in vLLM's model runner."""

from typing import Any

import vllm.envs
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.sampler import Sampler

from platform_plugins.engine.mixing import mix_into
from platform_plugins.engine.sampler import watch_samplers
from platform_plugins.engine.scheduler import GuardedScheduler
from platform_plugins.log import get_logger
from platform_plugins.options import read_options

logger = get_logger(__name__)


def guard_runner(worker: Any) -> None:
    runner = getattr(worker, "model_runner", None)
    if isinstance(runner, GPUModelRunner):
        mix_into(runner, GuardedRunner)
    else:
        logger.warning(
            "The guards are off: %s does not use vLLM's GPU model runner.",
            type(worker).__name__,
        )


class GuardedRunner(GPUModelRunner):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        options = read_options(self.vllm_config.additional_config)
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
        # vLLM prepares this only for models that always zero their new blocks.
        if scheduler_output.new_block_ids_to_zero and self.kv_block_zeroer is None:
            self._init_kv_zero_meta()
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
