"""The guards' part in vLLM's worker.

Weights enter and leave it as the checkpoint has them. Headroom is lifted before
anything may change them, and comes back before the next step.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu_worker import Worker

from platform_plugins.engine.adapters import checking_adapters
from platform_plugins.engine.last_words import keeping_last_words
from platform_plugins.log import get_logger

logger = get_logger(__name__)


def _lifting(name: str) -> Callable[..., Any]:
    def method(self: "GuardedWorker", *args: Any, **kwargs: Any) -> Any:
        # First, since a reload starts by swapping each layer's tensors for empty ones.
        self.model_runner.headroom.lift()
        return getattr(super(GuardedWorker, self), name)(*args, **kwargs)

    return method


class GuardedWorker(Worker):
    reload_weights = _lifting("reload_weights")
    start_weight_update = _lifting("start_weight_update")
    update_weights = _lifting("update_weights")
    sleep = _lifting("sleep")

    def finish_weight_update(self, *args: Any, **kwargs: Any) -> Any:
        self.model_runner.headroom.lift()
        self.model_runner.set_weights_real(True)
        return super().finish_weight_update(*args, **kwargs)

    def add_lora(self, lora_request: Any) -> bool:
        with checking_adapters(self.model_runner):
            return bool(super().add_lora(lora_request))

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with keeping_last_words():
            super().load_model(*args, **kwargs)
        # Training loops call the model's own method, from a worker extension.
        model, headroom = self.model_runner.get_model(), self.model_runner.headroom
        if headroom.keeper is not None and (
            stock := getattr(model, "load_weights", None)
        ):

            @wraps(stock)
            def load_weights(*args: Any, **kwargs: Any) -> Any:
                headroom.lift()
                return stock(*args, **kwargs)

            model.load_weights = load_weights

    def execute_model(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        if scheduler_output.total_num_scheduled_tokens:
            self.model_runner.headroom.reapply()
        return super().execute_model(scheduler_output, *args, **kwargs)

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_from_config(*args, **kwargs)
        # vLLM prepares this only for models that always zero their new blocks. Later
        # would be too late: an extensible cache shrinks, and some views of it do not.
        if self.model_runner.kv_block_zeroer is None:
            try:
                self.model_runner._init_kv_zero_meta()
            except Exception:
                logger.exception("Recovery cannot zero the blocks of this KV cache.")

    def save_sharded_state(self, *args: Any, **kwargs: Any) -> None:
        self.model_runner.headroom.refuse_saving()
        super().save_sharded_state(*args, **kwargs)

    def save_tensorized_model(self, *args: Any, **kwargs: Any) -> None:
        self.model_runner.headroom.refuse_saving()
        super().save_tensorized_model(*args, **kwargs)
