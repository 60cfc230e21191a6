"""A platform whose only job is to stop vLLM with the reason."""

from argparse import ArgumentParser
from typing import TYPE_CHECKING

from vllm.platforms.interface import Platform, PlatformEnum

from platform_plugins.engine.platforms.selection import select

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class RefusingPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"

    @classmethod
    def pre_register_and_update(cls, parser: ArgumentParser | None = None) -> None:
        # With a parser, vLLM may only be printing its help. Without one, it is about
        # to build its configuration and has not downloaded anything yet.
        if parser is None:
            raise RuntimeError(select().reason)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        raise RuntimeError(select().reason)
