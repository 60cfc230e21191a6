"""Starts the guards, as a guest of whichever platform vLLM chose. Ours too."""

from typing import Any

from vllm.config import SchedulerConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.worker.worker_base import WorkerWrapperBase

from platform_plugins import refusals, reliance
from platform_plugins.engine.guarding.flags import add_flags
from platform_plugins.engine.platforms.selection import select
from platform_plugins.guards.base import SetupPart
from platform_plugins.guards.dispatcher import setup_dispatcher
from platform_plugins.guards.shared.startup_errors import recording_startup_error
from platform_plugins.host import host
from platform_plugins.kernel_choice import check_gemm_name
from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, extends, mixed, patch
from platform_plugins.options import CONFIG_KEY, options_of, read_options, take_options

logger = get_logger(__name__)

_FOLDERS = "platform_plugins.folders"


def start() -> None:
    formats = "platform_plugins.quantization.registration"
    host().activate()
    has_formats = reliance.start("formats", f"{formats}:register")
    reliance.start("files", f"{_FOLDERS}.user_files:read_as_users_save_them")
    reliance.start("rope", f"{_FOLDERS}.rope:keep_base_under_overrides")
    reliance.start("pooling", f"{_FOLDERS}.pooling:read_every_mode")
    reliance.start(
        "startup-errors",
        "platform_plugins.guards.shared.startup_errors:raise_recorded_errors",
    )
    reliance.start("metrics", f"{__name__}.metrics:add_to_vllms_metrics")
    setup_dispatcher().call(SetupPart.install)

    @patch(EngineArgs, "add_cli_args")
    def add_our_flags(stock: Stock, parser: Any) -> Any:
        add_flags(parser := stock(parser))
        return parser

    @patch(EngineArgs, "create_model_config")
    def follow_options(stock: Stock, self: EngineArgs) -> Any:
        refusals.follow(read_options(self.additional_config))
        with refusals.unwrapped():
            return stock(self)

    @patch(EngineArgs, "create_engine_config")
    def end_on_the_refusal(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        with refusals.unwrapped():
            return stock(*args, **kwargs)

    @patch(VllmConfig, "__post_init__")
    def take_and_check_options(stock: Stock, self: VllmConfig) -> None:
        if not hasattr(self.device_config, CONFIG_KEY):  # a copy shares the original's
            take_options(self)
            if self.model_config is not None:
                _check_options(self)
        stock(self)

    @patch(SchedulerConfig, "get_scheduler_cls")
    def guard_scheduler(stock: Stock, self: SchedulerConfig) -> type:
        from platform_plugins.engine.guarding.scheduler import MODULE, GuardedScheduler

        can_mix = extends(chosen := stock(self), MODULE) and not reliance.broken(
            "scheduler"
        )
        return mixed(GuardedScheduler, chosen) if can_mix else chosen

    @patch(WorkerWrapperBase, "init_device")
    def guard_the_worker(stock: Stock, self: WorkerWrapperBase) -> None:
        from platform_plugins.engine.guarding.worker import guard_worker

        refusals.follow(options_of(self.vllm_config))
        with recording_startup_error():
            if has_formats:  # first, since a GPU's worker needs the loader now
                reliance.start("formats", f"{formats}:prepare_worker", self.vllm_config)
            stock(self)
            host().prepare_worker(self.vllm_config)
            if (model := self.vllm_config.model_config).runner_type == "pooling":
                reliance.start("pooling", f"{_FOLDERS}.pooling:prepare_worker", model)
            guard_worker(self.worker)

    @patch(InputProcessor, "__init__")
    def guard_input_processor(
        stock: Stock, self: InputProcessor, *args: Any, **kwargs: Any
    ) -> None:
        guarded = reliance.start("api", f"{__name__}.front_end:guard_front_end", self)
        stock(self, *args, **kwargs)
        refusals.follow(options_of(self.vllm_config))
        if guarded:
            guarded.start_guards()


def _check_options(config: VllmConfig) -> None:
    hardware = host().hardware()
    place = hardware.name if host().is_ours else f"{hardware.name}, as its guest"
    logger.info("Serving on %s: %s.", place, select().reason)
    setup_dispatcher().check_config(config)
    check_gemm_name(hardware, options_of(config).gemm_kernel)
    host().reductions(config)  # raises for one that it cannot honour
