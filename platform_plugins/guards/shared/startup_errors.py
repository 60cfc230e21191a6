"""Makes the reason why an engine did not start the last thing in the log.

vLLM's own last line is "See root cause above", a hundred lines further up.
"""

import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platform_plugins.mixing import Stock, patch
from platform_plugins.refusals import Refusal

# Not one of vLLM's variables, which are part of its compile cache key.
_FILE = "PLATFORM_PLUGINS_STARTUP_ERROR_FILE"


class StartupError(Refusal, RuntimeError):
    def __init__(self, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.details = details
        """JSON, which reaches the front end with the message."""


def raise_recorded_errors() -> None:
    from vllm.v1.engine import utils

    name = f"vllm-startup-error-{uuid.uuid4().hex}"
    path = Path(os.environ.setdefault(_FILE, os.path.join(tempfile.gettempdir(), name)))

    @patch(utils, "wait_for_engine_startup")
    def raise_the_cause(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except RuntimeError:
            if not path.exists():
                raise
            cause, details = json.loads(path.read_text())
            message = f"Engine core initialization failed. {cause}"
            raise StartupError(message, details) from None
        finally:
            path.unlink(missing_ok=True)


@contextmanager
def recording_startup_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The first rank's record stays. Either way, the error goes on to the log.
        record: list[Any] = [f"{type(error).__name__}: {error}", None]
        if isinstance(error, StartupError):
            record = [str(error), error.details]
        with suppress(OSError), open(os.environ.get(_FILE, ""), "x") as file:
            json.dump(record, file)
        raise
