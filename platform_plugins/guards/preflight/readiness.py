"""Which servers must answer a harmless prompt at start-up, and who sends it."""

from vllm.config import VllmConfig

from platform_plugins.guards.shared.startup_errors import StartupError
from platform_plugins.log import get_logger

logger = get_logger(__name__)


def takes_a_prompt(config: VllmConfig) -> bool:
    model = config.model_config
    # A connector's instance may serve half a request, or need its own kind of id.
    is_part = config.kv_transfer_config or config.ec_transfer_config
    is_dummy = config.load_config.load_format == "dummy"
    needs_more = model.is_encoder_decoder or model.is_diffusion
    return not (is_part or is_dummy or needs_more or config.is_mm_encoder_only)


def engine_sends_it(config: VllmConfig) -> bool:
    """Only a front end can have all of data-parallel experts' engines step together."""
    is_data_parallel = config.parallel_config.data_parallel_size > 1
    return not (is_data_parallel and config.model_config.is_moe)


def conclude(failure: str | None) -> None:
    if failure:
        raise StartupError(
            f"Preflight refuses this model: even harmless prompts fail. {failure}"
        )
    logger.info("Preflight passes: the model answers a prompt.")
