"""Tries an attention kernel on the real device before a layer relies on it."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from platform_plugins.kernel_choice import Choice, Objection, choose
from platform_plugins.kernels.conformance import check_attention
from platform_plugins.kernels.conformance.attention import Implementation
from platform_plugins.kernels.conformance.attention_cases import LOAD_CASES, Case

_check_once = cache(check_attention)


def choose_checked(
    impl: Any,
    *kernels: Implementation,
    objections: Mapping[str, str] = {},
    cases: tuple[Case, ...] = LOAD_CASES,
    further_check: Objection = lambda _: None,
) -> Choice:
    """Call it while the model is being built, when the default dtype is the model's."""
    by_name, dtype = {k.name: k for k in kernels}, torch.get_default_dtype()

    def check(name: str) -> str | None:
        with torch.device("cpu"), set_default_torch_dtype(torch.float32):
            return further_check(name) or _check_once(
                by_name[name],
                device=torch.device(current_platform.device_type),
                dtype=dtype,
                head_size=impl.head_size,
                num_heads=impl.num_heads,
                num_kv_heads=impl.num_kv_heads,
                cases=cases,
            )

    return choose(f"heads of {impl.head_size}", by_name, objections.get, check)
