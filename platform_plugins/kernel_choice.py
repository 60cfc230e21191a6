"""A layer's kernel is chosen once, at load. The log says which, and why."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from platform_plugins.hardware import Hardware, Kernel
from platform_plugins.log import get_logger
from platform_plugins.options import OptionError
from platform_plugins.spelling import suggest

logger = get_logger(__name__)

Objection = Callable[[Any], str | None]


@dataclass(frozen=True)
class Choice:
    """A layer of ours holds it as `choice`."""

    kernel: str
    alternatives: tuple[str, ...] = ()
    """Other kernels of ours that would take the layer."""


def choose(
    job: str,
    names: Iterable[str],
    objection: Objection,
    check: Objection | None = None,
    why: str = "the first choice",
    reference: str | None = None,
) -> Choice:
    """The first kernel that draws no objection, and then passes the check.

    If none does, the `reference` runs, which has nothing to be checked against.
    """
    passed_over: list[str] = []
    for name in names:
        if reason := objection(name):
            passed_over.append(f"{name} {reason}")
        elif check and (failure := check(name)):
            passed_over.append(f"{name} is wrong on this device ({failure})")
        else:
            return log_choice(job, name, "; ".join(passed_over) or why, bool(check))
    reasons = "; ".join(passed_over) or "none exists"
    if reference:
        return log_choice(job, reference, reasons)
    raise ValueError(f"No kernel can run {job}: {reasons}.")


def choose_declared(
    job: str,
    declared: Sequence[Kernel],
    requested: str | None,
    objection: Objection,
    check: Objection,
) -> tuple[Choice, Any]:
    """Also gives the class. A name of another kind of kernel is not a request."""
    kernels = {k.name: k for k in declared if k.name == requested}
    why = "asked for" if kernels else "the first choice"
    kernels = kernels or {k.name: k for k in declared}

    def by_name(ask: Objection) -> Objection:
        return lambda name: ask(kernels[name].load())

    choice = choose(job, kernels, by_name(objection), by_name(check), why)
    names = list(kernels)
    passed_over = names[: names.index(choice.kernel) + 1]
    others = [k for k in declared if k.name not in passed_over]
    alternatives = tuple(k.name for k in others if not objection(k.load()))
    return Choice(choice.kernel, alternatives), kernels[choice.kernel].load()


@cache  # once, not once for each layer
def log_choice(job: str, name: str, why: str, is_checked: bool = False) -> Choice:
    proof = f" {name} matches its reference on this device." if is_checked else ""
    logger.info("Using %s for %s: %s.%s", name, job, why, proof)
    return Choice(name)


def choice_of(layer: Any) -> Choice:
    """Of any layer, one on vLLM's own kernel too."""
    packed = getattr(layer, "packed", None) or getattr(layer, "packed_down", None)
    holder = packed.parts[0] if packed else getattr(layer, "impl", layer)
    if choice := getattr(holder, "choice", None):
        return choice
    if hasattr(layer, "attn_backend"):
        return Choice(layer.attn_backend.get_name())
    method = getattr(layer, "quant_method", layer)
    return Choice(type(getattr(method, "kernel", method)).__name__)


def check_gemm_name(hardware: Hardware, name: str | None) -> None:
    known = [kernel.name for kernel in hardware.dense_gemms + hardware.quantized_gemms]
    if name is not None and name not in known:
        raise OptionError(
            f"--gemm-kernel {name!r} is not a kernel for {hardware.name}. "
            + suggest(name, known)
        )
