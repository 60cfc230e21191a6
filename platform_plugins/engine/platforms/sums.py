"""The fp32 reductions that work the same way on every platform."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.device_communicators.base_device_communicator import (
    DeviceCommunicatorBase,
)
from vllm.distributed.parallel_state import get_tp_group
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_inspection import collect_layer_backends

from platform_plugins.kernel_choice import log_choice
from platform_plugins.log import get_logger
from platform_plugins.mixing import mix_into
from platform_plugins.options import OptionError
from platform_plugins.reductions import Reductions

logger = get_logger(__name__)


def configure_reductions(vllm_config: VllmConfig, reductions: Reductions) -> None:
    if "logits" in reductions:
        vllm_config.model_config.hf_config.head_dtype = "float32"
    if "state" in reductions:
        _widen_state(vllm_config, asked="state" in reductions.asked)
    if "allreduce" in reductions:
        passes = vllm_config.compilation_config.pass_config
        if passes.fuse_allreduce_rms:
            raise OptionError(
                "--fp32-reduce allreduce contradicts the fuse_allreduce_rms pass, "
                "which has an all-reduce of its own."
            )
        passes.fuse_allreduce_rms = False


def _widen_state(vllm_config: VllmConfig, asked: bool) -> None:
    model, cache = vllm_config.model_config, vllm_config.cache_config
    if not (model.is_hybrid or model.is_attention_free):
        return
    chosen = cache.mamba_ssm_cache_dtype
    # vLLM has already copied the checkpoint's own preference into the same setting.
    checkpoints = [
        getattr(model.hf_text_config, name, None)
        for name in ("mamba_ssm_dtype", "mamba_ssm_cache_dtype")
    ]
    if chosen in ("auto", "float32") or (asked and chosen in checkpoints):
        cache.mamba_ssm_cache_dtype = "float32"
    elif asked:
        raise OptionError(
            f"--fp32-reduce state contradicts --mamba-ssm-cache-dtype {chosen}."
        )


def report_sums(
    model: Any, reductions: Reductions, in_fp32: Callable[[str], bool | None]
) -> None:
    """Logs a reduction only if it holds for every layer that was built."""
    short = set()
    for layers in collect_layer_backends(model):
        name = "attention" if layers.kind == "attention" else "gemm"
        module = model.get_submodule(layers.modules[0])
        if isinstance(module, MambaBase | MMEncoderAttention):
            continue  # `state` covers the first, and the second has no split KV
        if name not in reductions:
            continue
        if verdict := in_fp32(layers.backend):
            if layers.backend.endswith("LinearKernel"):  # which we may have ranked
                why = "vLLM's best with no known 16-bit sums"
                log_choice("quantized layers", layers.backend, why)
            continue
        short.add(name)
        where = f"{layers.backend}, which runs {layers.modules[0]} and its like,"
        if verdict is None:
            logger.info("%s has sums that we have not audited.", where)
        elif name in reductions.asked:
            raise OptionError(
                f"--fp32-reduce {name} cannot be honoured: {where} sums in 16 bits."
            )
        else:
            logger.warning("%s sums in 16 bits on this chip.", where)
    held = Reductions(reductions.asked - short, reductions.automatic - short)
    logger.info("Summing in fp32: %s.", held)


def widen_all_reduce() -> None:
    if (communicator := get_tp_group().device_communicator) is not None:
        mix_into(communicator, Fp32Communicator)


class Fp32Communicator(DeviceCommunicatorBase):
    """In float16, two ranks' 40,000 overflow before a third rank's -40,000 arrives."""

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        return super().all_reduce(_widened(input_)).to(input_.dtype)

    def reduce_scatter(self, input_: torch.Tensor, *a: Any, **kw: Any) -> torch.Tensor:
        return super().reduce_scatter(_widened(input_), *a, **kw).to(input_.dtype)


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
