"""Starts the guards, as a guest of whichever platform vLLM chose. Ours too."""

from typing import Any

from vllm.config import SchedulerConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.worker.worker_base import WorkerWrapperBase

from platform_plugins import refusals, reliance
from platform_plugins.engine.guarding.flags import add_flags
from platform_plugins.engine.platforms.selection import select
from platform_plugins.guards.headroom import float16
from platform_plugins.guards.last_words import keeping_last_words
from platform_plugins.host import host
from platform_plugins.kernel_choice import check_gemm_name
from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, extends, mixed, patch
from platform_plugins.options import CONFIG_KEY, options_of, read_options, take_options

logger = get_logger(__name__)


def start() -> None:
    formats = "platform_plugins.quantization.registration"
    host().activate()
    has_formats = reliance.start("formats", f"{formats}:register")
    reliance.start("files", f"{__name__}.user_files:read_as_users_save_them")
    reliance.start("last-words", "platform_plugins.guards.last_words:pass_on")
    reliance.start("metrics", f"{__name__}.metrics:add_to_vllms_metrics")
    if not reliance.broken("float16"):
        float16.defer_float16_refusal()

    @patch(EngineArgs, "add_cli_args")
    def _(stock: Stock, parser: Any) -> Any:
        add_flags(parser := stock(parser))
        return parser

    @patch(EngineArgs, "create_model_config")
    def _(stock: Stock, self: EngineArgs) -> Any:
        refusals.follow(read_options(self.additional_config))
        return stock(self)

    @patch(VllmConfig, "__post_init__")
    def _(stock: Stock, self: VllmConfig) -> None:
        if not hasattr(self.device_config, CONFIG_KEY):  # a copy shares the original's
            take_options(self)
            if self.model_config is not None:
                _check_options(self)
        stock(self)

    @patch(SchedulerConfig, "get_scheduler_cls")
    def _(stock: Stock, self: SchedulerConfig) -> type:
        from platform_plugins.engine.guarding.scheduler import MODULE, GuardedScheduler

        can_mix = extends(chosen := stock(self), MODULE) and not reliance.broken(
            "scheduler"
        )
        return mixed(GuardedScheduler, chosen) if can_mix else chosen

    @patch(WorkerWrapperBase, "init_device")
    def _(stock: Stock, self: WorkerWrapperBase) -> None:
        from platform_plugins.engine.guarding.worker import guard_worker

        refusals.follow(options_of(self.vllm_config))
        with keeping_last_words():
            if has_formats:  # first, since a GPU's worker needs the loader now
                reliance.start("formats", f"{formats}:prepare_worker", self.vllm_config)
            stock(self)
            host().prepare_worker(self.vllm_config)
            guard_worker(self.worker)

    @patch(InputProcessor, "__init__")
    def _(stock: Stock, self: InputProcessor, *args: Any, **kwargs: Any) -> None:
        guarded = reliance.start("api", f"{__name__}.front_end:guard_front_end", self)
        stock(self, *args, **kwargs)
        refusals.follow(options_of(self.vllm_config))
        if guarded:
            guarded.start_guards()


def _check_options(config: VllmConfig) -> None:
    hardware = host().hardware()
    place = hardware.name if host().is_ours else f"{hardware.name}, as its guest"
    logger.info("Serving on %s: %s.", place, select().reason)
    float16.check_config(config)
    check_gemm_name(hardware, options_of(config).gemm_kernel)
    host().reductions(config)  # raises for one that it cannot honour
