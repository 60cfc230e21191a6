"""The fp32 reductions that work the same way on every platform."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.device_communicators.base_device_communicator import (
    DeviceCommunicatorBase,
)
from vllm.distributed.parallel_state import get_tp_group

from platform_plugins.mixing import mix_into
from platform_plugins.options import OptionError
from platform_plugins.reductions import Reductions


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
