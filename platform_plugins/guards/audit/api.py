"""Starts a refused engine again on other kernels."""

from __future__ import annotations

from functools import cache, partial
from inspect import signature
from typing import TYPE_CHECKING, Any

from vllm.v1.engine.core_client import EngineCoreClient

from platform_plugins.guards.audit.restarts import RefusalDetails, Restart
from platform_plugins.guards.base import ApiPart
from platform_plugins.guards.shared.startup_errors import StartupError
from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, patch, replaced

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine.input_processor import InputProcessor

    from platform_plugins.guards.dispatcher import Dispatcher

logger = get_logger(__name__)


class AuditApi(ApiPart):
    def __init__(self, dispatcher: Dispatcher, input_processor: InputProcessor) -> None:
        super().__init__(dispatcher, input_processor)
        _try_other_kernels()


@cache
def _try_other_kernels() -> None:
    def start(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        given = signature(stock).bind(*args, **kwargs).arguments
        config = given["vllm_config"]
        try:
            return stock(*args, **kwargs)
        except StartupError as error:
            is_apart = given.get("multiprocess_mode", True)
            is_alone = config.parallel_config.data_parallel_size == 1
            refusal = _refusal_in(error)
            if not (refusal and refusal.remedies and is_apart and is_alone):
                raise
        return _restart(partial(stock, *args, **kwargs), config, refusal)

    for name in ("make_client", "make_async_mp_client"):
        patch(EngineCoreClient, name)(start)


def _refusal_in(error: Exception) -> RefusalDetails | None:
    details = getattr(error, "details", None)
    return RefusalDetails.from_json(details) if details else None


def _restart(launch: Stock, config: VllmConfig, refusal: RefusalDetails) -> Any:
    Restart(refusal.evidence).tell(config)
    marginal = None
    for remedy in refusal.remedies:
        logger.warning("The audit starts the engine again with %s.", remedy.flag)
        change = remedy.change(config)
        try:
            with replaced(*change):
                client = launch()
        except RuntimeError as error:
            logger.warning("That is no better. %s", error)
            if (again := _refusal_in(error)) and again.is_marginal:
                marginal = remedy
            continue
        cause = f"{refusal.symptom} It is right without {' or '.join(remedy.suspects)}"
        if not remedy.is_automatic:
            client.shutdown()
            raise StartupError(
                f"The audit refuses to serve. {cause}: serve with {remedy.flag}."
            )
        setattr(*change)
        logger.warning("%s, so the audit serves with %s.", cause, remedy.flag)
        return client
    if marginal:
        logger.warning(
            "%s It only just passes with %s, so that gap is the model's own. The first "
            "kernels serve, and the audit only observes.",
            *(refusal.symptom, marginal.flag),
        )
        Restart(is_excused=True).tell(config)
        return launch()
    raise StartupError(
        f"The audit refuses to serve. {refusal.symptom} It is no better with "
        f"{' or '.join(remedy.flag for remedy in refusal.remedies)}: run "
        "`vllm-platform selftest`, or try another --dtype. --no-audit serves it as it "
        "is."
    )
