"""From a configuration and a recording to a report."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import torch

from platform_plugins.checks.layers import LayerReport
from platform_plugins.log import get_logger
from platform_plugins.reference import Unavailable
from platform_plugins.reference.checkpoint import is_damaged
from platform_plugins.reference.model import build, open_checkpoint
from platform_plugins.reference.rounding import Jitter, Rounding
from platform_plugins.reference.walk import Walk

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from platform_plugins.reference.served import Served

logger = get_logger(__name__)


def compare(
    config: VllmConfig, served: Served, headroom: float, seconds: float | None
) -> LayerReport:
    """With a time limit, it also stops at the first serious difference."""
    report, started = LayerReport(), time.monotonic()

    def is_late() -> bool:
        if seconds is not None and time.monotonic() > started + seconds:
            report.limitation = f"it stopped after {seconds:.0f} s"
            return True
        return False

    def should_stop() -> bool:
        return (seconds is not None and report.is_serious) or is_late()

    files = []
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
            checkpoint = open_checkpoint(config)
            files = sorted(checkpoint.files)
            reference = build(config.model_config, checkpoint)
            jitter = Jitter(Rounding.of(config, checkpoint.settings, headroom))
            Walk(reference, served, jitter, report, should_stop).run()
    except Unavailable as why:
        report.limitation = str(why)
    except Exception as error:
        # Transformers has hundreds of models, and its failure says nothing of vLLM's.
        logger.warning("The reference failed.", exc_info=error)
        report.limitation = f"the reference raised {type(error).__name__}: {error}"
    if not report.is_serious:
        damaged = (file for file in files if not is_late() and is_damaged(file))
        report.damaged_file = next(map(str, damaged), None)
    return report
