"""vLLM's Ray executor for workers that each take one of Ray's CPUs, and no card.

It names its actor's class directly, so ours stands in for a moment. Delete this when
vLLM accepts "CPU" as a platform's `ray_device_key`.
"""

from typing import Any

import ray
from vllm.v1.executor import ray_executor_v2

from platform_plugins.mixing import replaced


class CpuRayWorkerProc(ray_executor_v2.RayWorkerProc):
    def get_node_and_physical_gpu_ids(self) -> tuple[str, list[int]]:
        """Ray does not number CPUs, and no worker reads the number."""
        return ray.get_runtime_context().get_node_id(), [0]


class CpuRayExecutor(ray_executor_v2.RayExecutorV2):
    @staticmethod
    def _get_actor_resource_kwargs() -> dict[str, Any]:
        """The worker's bundle holds its CPU."""
        return {}

    def _init_executor(self) -> None:
        with replaced(ray_executor_v2, "RayWorkerProc", CpuRayWorkerProc):
            super()._init_executor()
