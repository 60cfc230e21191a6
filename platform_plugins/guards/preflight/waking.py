"""Keeps an engine from serving while it lacks the weights that it slept without."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from platform_plugins.guards.shared.stepping import wake_after
from platform_plugins.log import get_logger

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

logger = get_logger(__name__)

_SECONDS_BETWEEN_CHECKS = 10.0


class CheckWeights:
    """An order, which `WeightsFault` answers."""


@dataclass(frozen=True)
class WeightsFault:
    fault: str | None


class WakeCheck:
    def __init__(self, engine: EngineCore) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self._now = self._scheduler.guards.clock.now
        self._due_at: float | None = None
        self._fault: str | None = None
        self._is_outdated = False
        """The weights may have changed since the workers were asked."""

    def note_wake(self) -> None:
        self._due_at = self._now()

    def note_worker_call(self) -> None:
        """It may bring the weights, and a request may follow at once."""
        if self._due_at is not None:
            self._is_outdated = True
            self._scheduler.condemn("preflight", None)
            self._check_later()

    def is_due(self) -> bool:
        if self._due_at is None or self._scheduler.is_on_hold:
            return False
        _, waiting = self._scheduler.get_request_counts()
        return self._now() >= self._due_at or (self._is_outdated and waiting > 0)

    def order(self) -> CheckWeights:
        self._is_outdated = False
        return CheckWeights()

    def conclude(self, fault: str | None) -> None:
        if self._is_outdated:
            return
        if fault and not self._fault:
            logger.error("Preflight answers 503 until weights are loaded: %s.", fault)
        elif self._fault and not fault:
            logger.warning("Preflight finds that the weights are back.")
        self._fault, self._due_at = fault, None
        cause = f"The model woke without its weights: {fault}. Reload them."
        self._scheduler.condemn("preflight", fault and cause)
        if fault:
            self._check_later()

    def _check_later(self) -> None:
        self._due_at = self._now() + _SECONDS_BETWEEN_CHECKS
        wake_after(self._engine, _SECONDS_BETWEEN_CHECKS)
