"""Runs one check of any operation and records how it ended."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import torch

from platform_plugins.kernels.conformance.timing import microseconds


class Unsupported(Exception):
    """The implementation does not claim to serve this case."""


class Mismatch(Exception):
    """The implementation gave a wrong answer."""


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Verified:
    error: float
    launch: Callable[[], object]
    """Runs the kernel again, for timing."""


@dataclass(frozen=True)
class Check:
    operation: str
    implementation: str
    case: str
    dtype: torch.dtype
    device: torch.device
    verify: Callable[[], Verified]
    """Raises `Unsupported` or `Mismatch`."""


@dataclass(frozen=True)
class Result:
    operation: str
    implementation: str
    case: str
    dtype: str
    status: Status
    reason: str | None = None
    error: float | None = None
    microseconds: float | None = None
    traceback: str | None = None


def run_check(check: Check, *, bench: bool = False) -> Result:
    dtype = str(check.dtype).removeprefix("torch.")
    names = (check.operation, check.implementation, check.case, dtype)
    try:
        verified = check.verify()
        elapsed = microseconds([verified.launch], check.device) if bench else None
    except Unsupported as why:
        return Result(*names, Status.UNSUPPORTED, str(why))
    except Mismatch as why:
        return Result(*names, Status.FAILED, str(why))
    except Exception as error:  # noqa: BLE001 - a kernel that raises has failed
        last_line = str(error).strip().rpartition("\n")[2]
        reason = f"raised {type(error).__name__}: {last_line}"
        return Result(*names, Status.FAILED, reason, traceback=traceback.format_exc())
    return Result(*names, Status.PASSED, error=verified.error, microseconds=elapsed)
