"""vLLM's GPU worker and runner, on an NPU."""

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.mem_utils import MemorySnapshot
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.utils import request_memory

from ascend_plugin.attention.in_flight import MAX_HELD_BYTES
from ascend_plugin.startup import check_device
from platform_plugins.engine.torch_runner.worker import TritonlessWorker
from platform_plugins.kernels.conformance.scan import check_scan


class AscendWorker(TritonlessWorker):
    def init_device(self) -> None:
        index = self._visible_index()
        self.device = torch.device("npu", index)
        current_platform.set_device(self.device)
        check_device()
        if problem := check_scan(self.device):
            raise RuntimeError(
                f"The guards would miss garbage on this card: the scan {problem}. "
                "Please report this, with the output of `vllm-platform selftest`."
            )
        # vLLM's process groups take this local rank as the index of their device.
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            index,
            backend=current_platform.dist_backend,
        )
        self._allocate_hccl_buffers()
        set_random_seed(self.model_config.seed)
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = request_memory(self.init_snapshot, self.cache_config)
        self._init_workspace_and_model_runner()

    def determine_available_memory(self) -> int:
        available: int = super().determine_available_memory()
        if self.cache_config.kv_cache_memory_bytes:
            return available
        # The profiling runs no attention, whose held tensors and workspace need room.
        return available - 2 * MAX_HELD_BYTES

    def _visible_index(self) -> int:
        parallel = self.parallel_config
        self.local_rank: int = parallel.get_local_gpu_index(self.local_rank)
        if parallel.assigned_physical_gpu_ids is not None:
            set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
        if self.local_rank >= (count := torch.accelerator.device_count()):
            raise ValueError(
                f"Worker {self.local_rank} has no NPU: only {count} can be seen. Lower "
                "the parallel sizes, or list more in ASCEND_RT_VISIBLE_DEVICES."
            )
        return int(
            current_platform.logical_device_id_to_visible_device_id(self.local_rank)
        )

    def _allocate_hccl_buffers(self) -> None:
        """HCCL takes a group's memory on first use, which may follow the profiling."""
        for group in (get_tp_group(), get_pp_group()):
            if group.world_size > 1:
                group.all_reduce(torch.zeros(1, device=self.device))
