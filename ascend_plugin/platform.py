"""The Ascend 910B as a vLLM platform. It runs eagerly, on the vendor's operators."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch_npu
from vllm.platforms.interface import PlatformEnum

from platform_plugins.engine.platforms.tritonless import TritonlessPlatform
from platform_plugins.log import get_logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig


logger = get_logger(__name__)


def advised_settings(parallel: Any) -> dict[str, str]:
    """Of torch-npu and HCCL, within the limits that their manuals give."""
    settings = {}
    # It deals all cores out by card, and overrides `taskset` and a container's share.
    if len(os.sched_getaffinity(0)) == os.cpu_count():
        settings["CPU_AFFINITY_CONF"] = "1"
    # The vector cores serve only one group at a time.
    has_one_group = parallel.world_size_across_dp == parallel.tensor_parallel_size > 1
    if has_one_group and parallel.nnodes == 1 and not parallel.enable_expert_parallel:
        settings["HCCL_OP_EXPANSION_MODE"] = "AIV"
    return settings


class AscendPlatform(TritonlessPlatform):
    _enum = PlatformEnum.OOT
    device_name = "npu"
    device_type = "npu"
    dispatch_key = "PrivateUse1"
    dist_backend = "hccl"
    device_control_env_var = "ASCEND_RT_VISIBLE_DEVICES"
    ray_device_key = "NPU"
    ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES"]
    # vLLM compiles a few helpers even in eager mode, and Inductor would want Triton.
    simple_compile_backend = "eager"

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from platform_plugins.engine.torch_runner.other_device import stand_in_for_cuda

        super().register_triton_kernel_overrides()
        stand_in_for_cuda()

    @classmethod
    def top_k_top_p(cls) -> Callable[..., Any]:
        from ascend_plugin.sampling import apply_top_k_top_p

        return apply_top_k_top_p

    @classmethod
    def prepare_worker(cls, vllm_config: "VllmConfig") -> None:
        from ascend_plugin.layers import register_layers

        super().prepare_worker(vllm_config)
        register_layers()
        if "gemm" in cls.reductions(vllm_config).asked:
            # Not by default: the vendor documents neither its gain nor its cost.
            npu = torch_npu.npu
            npu.matmul.cube_math_type = npu.CubeMathType.USE_FP32_ADD

    @classmethod
    def unsupported_features(cls, vllm_config: "VllmConfig") -> dict[str, object]:
        model = vllm_config.model_config
        return super().unsupported_features(vllm_config) | {
            "torch.compile": vllm_config.compilation_config.mode,
            "KV connectors": vllm_config.kv_transfer_config,
            "--use-fp64-gumbel": model.use_fp64_gumbel,
            "--cpu-offload-gb": vllm_config.offload_config.uva.cpu_offload_gb,
        }

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        super().check_and_update_config(vllm_config)
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "ascend_plugin.worker.AscendWorker"
        # torch-npu cannot be initialised again in a forked child.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        for name, value in advised_settings(parallel).items():
            if name not in os.environ:
                logger.info("Setting %s=%s, as the vendor advises.", name, value)
                os.environ[name] = value

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        torch_npu.npu.set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch_npu.npu.manual_seed_all(seed)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return str(torch_npu.npu.get_device_name(device_id))

    @classmethod
    def get_current_memory_usage(cls, device: torch.types.Device = None) -> float:
        torch.accelerator.reset_peak_memory_stats(device)
        return torch.accelerator.max_memory_allocated(device)

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True
