"""Run vLLM's GPU model runner without Triton, on `kernels.runner`."""

from collections.abc import Callable, Iterator
from functools import cache
from inspect import Parameter, isfunction, signature
from pkgutil import resolve_name
from typing import Any

from vllm.platforms import current_platform
from vllm.triton_utils import triton
from vllm.triton_utils.dispatcher import register_kernels
from vllm.utils.math_utils import next_power_of_2
from vllm.v1.worker.cpu.buffer_utils import UvaBuffer
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu.spec_decode.ngram import speculator as ngram

from platform_plugins.engine.torch_runner.launchers import LAUNCHERS, TOP_K_TOP_P
from platform_plugins.engine.torch_runner.methods import METHODS


@cache
def register_runner_kernels(top_k_top_p: Callable[..., Any] | None = None) -> None:
    """Replace the runner's Triton kernels. Call it before building the runner."""
    register_kernels(LAUNCHERS | ({TOP_K_TOP_P: top_k_top_p} if top_k_top_p else {}))
    # register_kernels would wrap these in an object that does not bind `self`.
    for (owner, name), method in METHODS.items():
        setattr(owner, name, method)

    # Launchers size their blocks with this, and vLLM's stand-in for Triton lacks it.
    if not hasattr(triton, "next_power_of_2"):
        triton.next_power_of_2 = next_power_of_2
    # Its constructor insists on Triton, which only the replaced `propose` used.
    ngram.HAS_TRITON = True
    # The stock buffer needs pinned memory; vLLM swaps it only if it has Triton.
    if current_platform.device_type == "cpu":
        buffer_utils.UvaBuffer = UvaBuffer


def misfits() -> Iterator[str]:
    """Our replacements that no longer take the arguments of what they replace."""
    # A kernel's arguments are passed by position, so their names do not matter.
    named = [name for name in LAUNCHERS if not name.endswith("_kernel")]
    pairs = [(resolve_name(name), LAUNCHERS[name]) for name in named]
    pairs += [(getattr(*place), ours) for place, ours in METHODS.items()]
    for stock, ours in (pair for pair in pairs if isfunction(pair[0])):
        theirs, known = (
            list(signature(stock).parameters),
            signature(ours).parameters.values(),
        )
        listed = [p for p in known if p.kind is p.POSITIONAL_OR_KEYWORD]
        # An older vLLM does not pass the optional ones that a newer one added.
        while len(listed) > len(theirs) and listed[-1].default is not Parameter.empty:
            listed.pop()
        names = [p.name for p in listed]
        takes_the_rest = any(p.kind is p.VAR_KEYWORD for p in known)
        if names != (theirs[: len(names)] if takes_the_rest else theirs):
            yield f"{stock.__module__}.{stock.__qualname__} has other parameters"
