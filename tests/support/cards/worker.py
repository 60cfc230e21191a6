"""vLLM's GPU worker, less the steps that talk to a CUDA device."""

from functools import partial

import torch
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes


class SimulatedWorker(Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            "gloo",
        )
        self._init_workspace_and_model_runner()

    def load_model(self, **options):
        super().load_model(**options)
        for layer in self.model_runner.model.modules():
            if type(layer).__name__ == "QwenGatedDeltaNetAttention":
                from tests.support.cards.linear_attention import forward_core

                layer._forward_core = partial(forward_core, layer)

    def determine_available_memory(self):
        return 4 << 20

    def compile_or_warm_up_model(self):
        return CompilationTimes(language_model=0.0, encoder=0.0)
