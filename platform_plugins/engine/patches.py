"""The places where we wrap a vLLM function to put the guards in.

The public hook for each would harm a working setup. Delete a patch when vLLM
lets a plugin add to the class that it chose, rather than choose in its place.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import SchedulerConfig
from vllm.platforms import current_platform
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.metrics.loggers import StatLoggerManager
from vllm.v1.worker.worker_base import WorkerWrapperBase

from platform_plugins.engine.last_words import keeping_last_words, pass_on_last_words
from platform_plugins.mixing import patch

Stock = Callable[..., Any]


def install_guards() -> None:
    pass_on_last_words()

    @patch(SchedulerConfig, "get_scheduler_cls")
    def _(stock: Stock, self: SchedulerConfig) -> type:
        # Setting `scheduler_cls` displaces the user's, and those that diffusion and
        # prefix-LM models need.
        from platform_plugins.engine.scheduler import guarded_scheduler

        return guarded_scheduler(stock(self))

    @patch(WorkerWrapperBase, "init_device")
    def _(stock: Stock, self: WorkerWrapperBase) -> None:
        # Setting `worker_cls` displaces the user's, and CUDA checkpointing rejects any
        # worker class but vLLM's own.
        from platform_plugins.engine.gguf import prepare_gguf_worker
        from platform_plugins.engine.runner import guard_runner

        with keeping_last_words():
            prepare_gguf_worker(self.vllm_config)  # a GPU's worker needs the loader now
            stock(self)
            current_platform.prepare_worker(self.vllm_config)
            guard_runner(self.worker)

    @patch(StatLoggerManager, "__init__")
    def _(stock: Stock, self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # Merely declaring a `vllm.stat_logger_plugins` entry overrides
        # --disable-log-stats, even where we leave the machine to another platform.
        from platform_plugins.engine.metrics import GuardStatLogger

        stock(self, vllm_config, *args, **kwargs)
        # First, so that it takes our counts out of the stats before others read them.
        self.stat_loggers.insert(0, GuardStatLogger(vllm_config, self.engine_indexes))

    @patch(InputProcessor, "__init__")
    def _(stock: Stock, self: InputProcessor, *args: Any, **kwargs: Any) -> None:
        # Only a process that takes requests builds one.
        from platform_plugins.engine.front_end import guard_inputs, patch_front_end

        patch_front_end()
        stock(self, *args, **kwargs)
        guard_inputs(self)
