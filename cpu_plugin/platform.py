"""vLLM's CPU platform, without the compiled kernels that only its CPU build has."""

import os
import sys
from typing import TYPE_CHECKING

import psutil
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform

from platform_plugins import reliance
from platform_plugins.engine.platforms.tritonless import TritonlessPlatform
from platform_plugins.kernel_choice import log_choice

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from platform_plugins.kernels.row_scan import RowScan


class CpuPluginPlatform(TritonlessPlatform, CpuPlatform):
    ray_device_key = "CPU"
    gated_delta_layer = "cpu_plugin.native.gated_delta_layer:NativeGatedDeltaNet"

    def __init__(self) -> None:
        # Before `vllm serve` asks for spawn, which would import everything again.
        # vLLM ends OpenMP's threads before it forks, so the child cannot hang on them.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")

    @classmethod
    def activate(cls) -> None:
        super().activate()
        if "vllm.entrypoints.launchers.launcher" in sys.modules:  # only in a server
            reliance.start("cpu/port", "cpu_plugin.port:close_the_port_in_forks")

    @classmethod
    def import_kernels(cls) -> None:
        """Nothing to import: the wheel's extensions are built for another device."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        # First: it turns torch's streams and events into no-ops.
        import vllm.v1.worker.cpu.shm  # noqa: F401

        from cpu_plugin.activations import define_missing_activations
        from cpu_plugin.memory import register_lazy_cache_allocation

        super().register_triton_kernel_overrides()
        define_missing_activations()
        register_lazy_cache_allocation()

    @classmethod
    def prepare_worker(cls, vllm_config: "VllmConfig") -> None:
        from cpu_plugin.linear import register_dense_gemms
        from cpu_plugin.native.custom_ops import register_layers

        super().prepare_worker(vllm_config)
        register_dense_gemms(vllm_config)
        reliance.start("cpu/routing", "cpu_plugin.routing:apply_routing_biases")
        if not vllm_config.compilation_config.mode:  # torch.compile fuses them itself
            register_layers()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        super().apply_config_platform_defaults(vllm_config)
        compilation = vllm_config.compilation_config
        if compilation.mode == CompilationMode.VLLM_COMPILE:
            # Splitting the graph only serves CUDA graphs.
            compilation.mode = CompilationMode.DYNAMO_TRACE_ONCE
        if not {"all", "none"} & set(compilation.custom_ops):
            compilation.custom_ops.append("none")

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        super().check_and_update_config(vllm_config)
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "cpu_plugin.worker.CpuWorker"
        if parallel.distributed_executor_backend == "ray":
            from cpu_plugin.ray_executor import CpuRayExecutor

            parallel.distributed_executor_backend = CpuRayExecutor
        if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
            vllm_config.cache_config.kv_cache_memory_bytes = int(gibibytes) << 30
        # vLLM's "auto" refuses to start more workers than there are NUMA nodes.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        # A direct reload could not write to the layouts that our matmuls keep.
        os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        # CpuPlatform's blocks of 128 suit its own kernel, and miss short prefixes.
        super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)

    @classmethod
    def get_current_memory_usage(cls, device: object = None) -> float:
        # CpuPlatform counts the whole machine's, and so other processes' too.
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    @classmethod
    def row_scan(cls) -> "RowScan":
        from cpu_plugin.native import library, row_scan

        if why := library.why_unavailable():
            log_choice("the sentinel", "plain torch", f"native {why}")
            return super().row_scan()
        return row_scan.scan_rows

    @classmethod
    def get_punica_wrapper(cls) -> str:
        from cpu_plugin.native import lora_wrapper

        if not lora_wrapper.is_chosen():
            return super().get_punica_wrapper()
        return "cpu_plugin.native.lora_wrapper.NativePunicaWrapper"

    @classmethod
    def opaque_attention_op(cls) -> bool:
        from vllm.config import get_current_vllm_config

        # Only torch.compile needs the operator, and dispatching it is slow.
        return bool(get_current_vllm_config().compilation_config.mode)

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return Platform.get_device_communicator_cls()

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return False
