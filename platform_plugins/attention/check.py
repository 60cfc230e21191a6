"""Tries an attention kernel on the real device before a model relies on it."""

from functools import cache

import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from platform_plugins.kernels.conformance import check_attention
from platform_plugins.kernels.conformance.attention import Implementation
from platform_plugins.kernels.conformance.attention_cases import LOAD_CASES, Case
from platform_plugins.log import get_logger

logger = get_logger(__name__)


def check_on_device(
    kernel: str | Implementation,
    head_size: int,
    num_heads: int,
    num_kv_heads: int,
    cases: tuple[Case, ...] = LOAD_CASES,
) -> None:
    """Call it while the model is being built, when the default dtype is the model's."""
    _check(kernel, torch.get_default_dtype(), head_size, num_heads, num_kv_heads, cases)


@cache
def _check(
    kernel: str | Implementation,
    dtype: torch.dtype,
    head_size: int,
    num_heads: int,
    num_kv_heads: int,
    cases: tuple[Case, ...],
) -> None:
    with torch.device("cpu"), set_default_torch_dtype(torch.float32):
        failure = check_attention(
            kernel,
            device=torch.device(current_platform.device_type),
            dtype=dtype,
            head_size=head_size,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            cases=cases,
        )
    name = kernel if isinstance(kernel, str) else kernel.name
    if failure:
        raise RuntimeError(
            f"The {name} attention kernel is wrong on this device: {failure}. Choose "
            "another --attention-backend, and report `vllm-platform selftest`'s output."
        )
    logger.info("%s matches its reference on this device.", name)
