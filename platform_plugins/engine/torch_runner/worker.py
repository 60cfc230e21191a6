"""vLLM's GPU worker, for a platform with no Triton and no graphs."""

import gc
from contextlib import AbstractContextManager, nullcontext

from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu.warmup import warmup_kernels
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes


class TritonlessWorker(Worker):
    def _validate_triton(self) -> None:
        """The runner's kernels have been replaced, so it needs none."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        """The pools serve sleep mode, which these platforms refuse."""
        return nullcontext()

    def _init_workspace_and_model_runner(self) -> None:
        # vLLM collects garbage often while loading, and its imports make that slow.
        gc.freeze()
        super()._init_workspace_and_model_runner()

    def compile_or_warm_up_model(self) -> CompilationTimes:
        # Real prefill, decode and sampling steps: what cannot run fails before /health.
        warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens)
        set_random_seed(self.model_config.seed)
        return CompilationTimes(
            language_model=self.compilation_config.compilation_time,
            encoder=self.compilation_config.encoder_compilation_time,
        )
