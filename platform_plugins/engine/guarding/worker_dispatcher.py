"""A worker's dispatcher, which turns a guard off only when all ranks do."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from platform_plugins.guards import GUARDS
from platform_plugins.guards.base import WorkerPart
from platform_plugins.guards.dispatcher import Dispatcher
from platform_plugins.guards.shared.ranks import OtherRankFailed, gather_failures
from platform_plugins.refusals import Refusal

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class WorkerDispatcher(Dispatcher):
    def __init__(
        self, config: VllmConfig, runner: GPUModelRunner, obstacles: Mapping[str, str]
    ) -> None:
        self._why_unfit_to_serve: str | None = None
        super().__init__("worker", config, runner, obstacles)
        self._first_parts: dict[str, WorkerPart] = dict(self.parts)

    def call_together(self, hook: Callable[..., None], *args: object) -> None:
        """For a hook in which ranks wait for each other."""
        self.turn_off_failed()
        for guard in GUARDS:
            if guard.worker and self.options.runs(guard.name):
                self.call_part(guard.name, hook, *args)
                self.turn_off_failed()

    def turn_off_failed(self) -> None:
        """All ranks call this together."""
        if self.options.guards != "off":
            self.turn_off(gather_failures(self.failures))

    def check_can_serve(self) -> None:
        if self._why_unfit_to_serve:
            raise Refusal(self._why_unfit_to_serve)

    def check_weights_are_free(self) -> None:
        """Raises if they cannot be replaced or saved."""
        for name, part in self._first_parts.items():
            has_failed = name in self.failures or name not in self.parts
            if has_failed and part.has_changed_model:
                raise Refusal(
                    f"The {name} guard changed this model and then failed, so its "
                    "weights cannot be replaced or saved until the server restarts."
                )

    def _note_failure(self, name: str, hook: str, error: Exception) -> None:
        if any(part.is_model_half_changed for part in self.parts.values()):
            # Its caller may be no step, and then the next one has to stop the engine.
            self._why_unfit_to_serve = (
                f"The {name} guard failed in {hook} while the model was half changed: "
                f"{error!r}. --no-{name} serves without it."
            )
            raise Refusal(self._why_unfit_to_serve) from error
        if not isinstance(error, OtherRankFailed):  # which has logged the cause
            super()._note_failure(name, hook, error)
