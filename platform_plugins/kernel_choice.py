"""Picks one of the declared kernels for a layer, at load, and says why."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from platform_plugins.hardware import Hardware, Kernel
from platform_plugins.log import get_logger
from platform_plugins.options import OptionError
from platform_plugins.spelling import suggest

logger = get_logger(__name__)


def choose_kernel(
    job: str,
    declared: Sequence[Kernel],
    requested: str | None,
    objection: Callable[[Any], str | None],
) -> Kernel:
    """The first kernel, or else the requested one, whose class draws no objection.

    A name that belongs to another kind of kernel leaves this choice automatic.
    """
    named = [kernel for kernel in declared if kernel.name == requested]
    passed_over: list[str] = []
    for kernel in named or declared:
        if reason := objection(kernel.load()):
            passed_over.append(f"{kernel.name} {reason}")
            continue
        why = "; ".join(passed_over) or ("asked for" if named else "the first choice")
        log_choice(job, kernel.name, why)
        return kernel
    raise ValueError(
        f"No kernel can run {job}: {'; '.join(passed_over) or 'none exists'}."
    )


@cache  # once, not once for each layer
def log_choice(job: str, name: str, why: str) -> None:
    logger.info("Using %s for %s: %s.", name, job, why)


def check_gemm_name(hardware: Hardware, name: str | None) -> None:
    known = [kernel.name for kernel in hardware.dense_gemms + hardware.quantized_gemms]
    if name is not None and name not in known:
        raise OptionError(
            f"--gemm-kernel {name!r} is not a kernel for {hardware.name}. "
            + suggest(name, known)
        )
