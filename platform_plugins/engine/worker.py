"""Weights enter and leave a worker as the checkpoint has them, never rescaled."""

from typing import Any

from vllm.v1.worker.gpu_worker import Worker


class GuardedWorker(Worker):
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        with self.model_runner.headroom.lifted():
            super().reload_weights(*args, **kwargs)

    def start_weight_update(self) -> None:
        super().start_weight_update()
        self.model_runner.headroom.lift()

    def _end_weight_update(self, refresh: bool) -> None:
        super()._end_weight_update(refresh)
        self.model_runner.headroom.reapply()

    def save_sharded_state(self, *args: Any, **kwargs: Any) -> None:
        self.model_runner.headroom.refuse_saving()
        super().save_sharded_state(*args, **kwargs)

    def save_tensorized_model(self, *args: Any, **kwargs: Any) -> None:
        self.model_runner.headroom.refuse_saving()
        super().save_tensorized_model(*args, **kwargs)
