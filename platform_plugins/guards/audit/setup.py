"""Refuses an option that the audit cannot honour."""

from __future__ import annotations

from typing import TYPE_CHECKING

from platform_plugins.guards.base import SetupPart
from platform_plugins.options import options_of
from platform_plugins.refusals import NeedsGuard

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class AuditSetup(SetupPart):
    def check_can_be_off(self, config: VllmConfig, why_off: str) -> None:
        options = options_of(config)
        if options.audit_every_reply and options.guards != "off":
            raise NeedsGuard(f"--audit-every-reply cannot apply: {why_off}.")
