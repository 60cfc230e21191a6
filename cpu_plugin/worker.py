"""vLLM's GPU worker and runner, with host memory as the device."""

import os
from collections.abc import Callable
from functools import partial
from inspect import getmembers, isfunction
from typing import Any

import psutil
import torch
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.mem_utils import format_gib
from vllm.utils.torch_utils import set_random_seed, startup_omp_num_threads
from vllm.v1.worker.gpu import warmup
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from cpu_plugin.memory import default_cache_bytes, memory_for_each
from cpu_plugin.replay.steps import Replay
from cpu_plugin.threads import Threads
from platform_plugins.engine.torch_runner.worker import TritonlessWorker
from platform_plugins.log import get_logger
from platform_plugins.mixing import replaced

logger = get_logger(__name__)

# The calls through which something outside may change the model.
_EDITS = ("get_model", "reload_weights", "reset_weights")
# Nothing is compiled or reserved for a batch's size, and a full one takes seconds.
_WARM_UP_REQUESTS = 8


class CpuWorker(TritonlessWorker):
    _threads: Threads | None = None

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            backend="gloo",
        )
        if "OMP_NUM_THREADS" not in os.environ:
            # torch counts physical cores, and vLLM knows a container's CPU quota.
            cores = min(torch.get_num_threads(), startup_omp_num_threads(1))
            torch.set_num_threads(
                max(1, cores // self.parallel_config.local_world_size)
            )
            # Several workers would each take the others for busy programs.
            if self.parallel_config.local_world_size == 1 and cores > 1:
                self._threads = Threads()
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def load_model(self, **kwargs: Any) -> None:
        # vLLM drops to one thread after loading, which suits a host that feeds a GPU.
        num_threads = torch.get_num_threads()
        super().load_model(**kwargs)
        torch.set_num_threads(num_threads)
        logger.info("Computing on %d threads.", num_threads)
        self.model_runner.replay = Replay(self.vllm_config)
        for name in (*_EDITS, *self._extension_methods()):
            setattr(self, name, partial(self._edit, getattr(self, name)))

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        if self._threads and self._threads.adjust():
            self.model_runner.replay.forget()  # a recording holds the old number
        with self.model_runner.replay.stepping(self.model_runner):
            return super().execute_model(*args, **kwargs)

    def determine_available_memory(self) -> int:
        total, available = memory_for_each(self.parallel_config.local_world_size)
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is not None:
            size, source = cache.kv_cache_memory_bytes, "--kv-cache-memory-bytes"
        elif cache.gpu_memory_utilization is not None:
            used = psutil.Process().memory_info().rss
            size = int(total * cache.gpu_memory_utilization) - used
            source = "--gpu-memory-utilization"
        else:
            size = default_cache_bytes(
                available, self._bytes_per_request(), self.scheduler_config.max_num_seqs
            )
            source = "the default; --kv-cache-memory-bytes changes it"
        if not 0 < size <= available:
            raise ValueError(
                f"The KV cache would get {format_gib(size)} GiB ({source}), with "
                f"{format_gib(available)} GiB of memory free after loading the model."
            )
        logger.info("The KV cache takes %s GiB (%s).", format_gib(size), source)
        return size

    def compile_or_warm_up_model(self) -> CompilationTimes:
        if self.model_runner.supports_mm_inputs:
            self.model_runner.profile_run()  # the only warm-up that runs the encoder
        fewer = partial(_fewer_requests, warmup._cap_num_warmup_reqs)
        with replaced(warmup, "_cap_num_warmup_reqs", fewer):
            return super().compile_or_warm_up_model()

    def _extension_methods(self) -> list[str]:
        if not (name := self.parallel_config.worker_extension_cls):
            return []
        methods = getmembers(resolve_obj_by_qualname(name), isfunction)
        return [name for name, _ in methods if not name.startswith("_")]

    def _edit(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.model_runner.replay.forget()
        return method(*args, **kwargs)

    def _bytes_per_request(self) -> int:
        """The cache that one request of the longest length needs, at most."""
        layers = self.model_runner.get_kv_cache_layer_configs().values()
        # Spare blocks: vLLM's null block, a part-filled one, and room for drafts.
        return sum(
            (self.model_config.max_model_len // layer.spec.block_size + 4)
            * layer.spec.page_size_bytes
            for layer in layers
        )


def _fewer_requests(cap: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    return min(cap(*args, **kwargs), _WARM_UP_REQUESTS)
