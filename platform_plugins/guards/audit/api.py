"""Starts a refused engine again on other kernels, and fails /health for a wrong one."""

from functools import cache, partial
from http import HTTPStatus
from inspect import signature
from typing import Any

from vllm.exceptions import GracefulHTTPError
from vllm.v1.engine.core_client import EngineCoreClient

from platform_plugins.guards.audit.remedies import Remedy
from platform_plugins.guards.base import ApiPart
from platform_plugins.guards.last_words import StartupError
from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, patch, replaced

logger = get_logger(__name__)


class AuditApi(ApiPart):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        _try_other_kernels()

    def check_health(self, engine: Any) -> None:
        if cause := getattr(engine.output_processor, "notice", None):
            raise GracefulHTTPError(
                f"The audit finds the model's output wrong. {cause}",
                HTTPStatus.SERVICE_UNAVAILABLE,
            )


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
            if not (error.details[1:] and is_apart and is_alone):
                raise
            symptom, *remedies = error.details
        launch = partial(stock, *args, **kwargs)
        return _restart(launch, config, symptom, [Remedy(**r) for r in remedies])

    for name in ("make_client", "make_async_mp_client"):
        patch(EngineCoreClient, name)(start)


def _restart(launch: Stock, config: Any, symptom: str, remedies: list[Remedy]) -> Any:
    for remedy in remedies:
        logger.warning("The audit starts the engine again with %s.", remedy.flag)
        change = remedy.change(config)
        try:
            with replaced(*change):
                client = launch()
        except RuntimeError as error:
            logger.warning("That is no better. %s", error)
            continue
        cause = f"{symptom} It is right without {' or '.join(remedy.suspects)}"
        if not remedy.is_automatic:
            client.shutdown()
            raise StartupError(
                f"The audit refuses to serve. {cause}: serve with {remedy.flag}."
            )
        setattr(*change)
        logger.warning("%s, so the audit serves with %s.", cause, remedy.flag)
        return client
    raise StartupError(
        f"The audit refuses to serve. {symptom} It is no better with "
        f"{' or '.join(remedy.flag for remedy in remedies)}: run `vllm-platform "
        "selftest`, or try another --dtype. --no-audit serves it as it is."
    )
