"""What an error tells the operator to try: only what could work, and is not on yet."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from platform_plugins.host import host
from platform_plugins.options import options_of

DAMAGED_WEIGHTS = (
    "That points to damaged or lost weights: check the checkpoint's files against "
    "their source, or reload the weights after a level-2 sleep."
)


def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def for_overflow(config: VllmConfig, why_no_headroom: str | None = None) -> str:
    if config.model_config.dtype != torch.float16:
        return DAMAGED_WEIGHTS
    cures = [f"serve with --dtype {name}" for name in _wider_dtypes(config)[:1]]
    cures += _fp32_sums(config, "attention", "gemm", "allreduce")
    if not options_of(config).headroom:
        cures, why_no_headroom = ["remove --no-headroom", *cures], None
    return _sentence("That is an overflow of float16", cures) + _headrooms_limit(
        why_no_headroom
    )


def for_encoder(config: VllmConfig) -> str:
    if config.model_config.dtype != torch.float16:
        return DAMAGED_WEIGHTS
    cures = [f"serve with --dtype {name}" for name in _wider_dtypes(config)[:1]]
    if not options_of(config).headroom:
        cures.insert(0, "remove --no-headroom")
    return _sentence("The usual cause is an overflow of float16", cures)


def for_kernel(config: VllmConfig) -> str:
    return _sentence(
        "The values before it were finite, which points to that kernel, its weights or "
        "the device",
        ["run `vllm-platform selftest`", *_fp32_sums(config, "attention", "gemm")],
    )


def for_head(config: VllmConfig, why_no_headroom: str | None = None) -> str:
    cures = []
    if config.model_config.dtype == torch.float16:
        cures = _fp32_sums(config, "logits")
    return _sentence(
        "Every layer's result was sound, so the fault is in the output head",
        [*cures, "check the head's weights"],
    ) + _headrooms_limit(why_no_headroom)


def untraced(config: VllmConfig) -> str:
    cures = []
    if not options_of(config).recovery:
        cures.append("remove --no-recovery, to have the layer found")
    if config.model_config.dtype != torch.float16:
        return _sentence(
            "The usual causes are damaged weights and a faulty device", cures
        )
    cures += [f"serve with --dtype {name}" for name in _wider_dtypes(config)[:1]]
    return _sentence("The usual cause is an overflow of float16", cures)


def _sentence(cause: str, cures: list[str]) -> str:
    return f"{cause}: {', or '.join(cures)}." if cures else f"{cause}."


def _headrooms_limit(why_no_headroom: str | None) -> str:
    return f" Headroom cannot help: {why_no_headroom}." if why_no_headroom else ""


def usable_dtypes(config: VllmConfig) -> set[torch.dtype]:
    usable = set(current_platform.supported_dtypes)
    if config.quant_config is not None:
        usable &= set(config.quant_config.get_supported_act_dtypes())
    return usable


def _wider_dtypes(config: VllmConfig) -> list[str]:
    usable = usable_dtypes(config)
    return [name_of(d) for d in (torch.bfloat16, torch.float32) if d in usable]


def _fp32_sums(config: VllmConfig, *names: str) -> list[str]:
    if config.model_config.dtype == torch.float32:
        return []
    on = host().reductions(config)
    offered = set(host().hardware().fp32_reductions)
    if config.parallel_config.tensor_parallel_size == 1:
        offered -= {"allreduce"}
    off = [name for name in names if name in offered and name not in on]
    return [f"add --fp32-reduce {','.join(off)}"] if off else []
