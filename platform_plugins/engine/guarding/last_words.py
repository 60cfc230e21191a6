"""Makes the reason why a worker did not start the last thing in the log.

vLLM's own last words are "See root cause above", a hundred lines further up.
"""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platform_plugins.mixing import Stock, patch

# Not one of vLLM's variables, which are part of its compile cache key.
_FILE = "PLATFORM_PLUGINS_LAST_WORDS"


def pass_on_last_words() -> None:
    from vllm.v1.engine import utils

    name = f"vllm-last-words-{uuid.uuid4().hex}"
    path = Path(os.environ.setdefault(_FILE, os.path.join(tempfile.gettempdir(), name)))

    @patch(utils, "wait_for_engine_startup")
    def _(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except RuntimeError:
            if not path.exists():
                raise
            cause = path.read_text(errors="replace")
            raise RuntimeError(f"Engine core initialization failed. {cause}") from None
        finally:
            path.unlink(missing_ok=True)


@contextmanager
def keeping_last_words() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The first rank's stay. Either way, the error itself goes on to the log.
        with (
            suppress(OSError),
            open(os.environ.get(_FILE, ""), "x", errors="replace") as file,
        ):
            file.write(f"{type(error).__name__}: {error}")
        raise
