"""What becomes of a fault that preflight finds, and of a check that cannot run."""

from collections.abc import Iterator
from contextlib import contextmanager

from platform_plugins.log import get_logger
from platform_plugins.options import Options
from platform_plugins.quantization.errors import CheckpointError

logger = get_logger(__name__)


def refuse_or_warn(options: Options, fault: str, what: str = "this model") -> None:
    if options.enforcing:
        raise CheckpointError(
            f"Preflight refuses {what}, which could only answer with garbage: "
            f"{fault}. --no-preflight skips this check."
        )
    logger.warning("Preflight would refuse %s: %s.", what, fault)


@contextmanager
def harmless() -> Iterator[None]:
    """A check that cannot run on some model must not stop that model from serving."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception:
        logger.exception("A preflight check could not run, and is left out.")
