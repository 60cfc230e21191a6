"""Finds out whether `import torch` would fail, without risking this process."""

import signal
import subprocess
import sys
from importlib.metadata import entry_points


def import_failure() -> str | None:
    """What torch's import says as it fails, where a vendor's extension joins in."""
    extensions = sorted(entry.name for entry in entry_points(group="torch.backends"))
    if not extensions or "torch" in sys.modules:
        return None
    result = subprocess.run(
        [sys.executable, "-P", "-c", "import torch"],
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode == 0:
        return None
    lines = result.stderr.strip().splitlines()
    # The first error is the cause; torch's own, the last, names only the extension.
    errors = [line for line in lines if line.partition(":")[0].endswith("Error")]
    if result.returncode < 0:
        errors = [f"{signal.strsignal(-result.returncode)}", *lines[-1:]]
    said = " / ".join(errors or lines[-1:]).rstrip(".")
    return (
        f"`import torch`, which loads {', '.join(extensions)}, fails: {said}. "
        'Run `python -c "import torch"` for the whole error.'
    )
