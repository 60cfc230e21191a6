"""Running the installed commands in a new process."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path


def run(command, *arguments, **env):
    return subprocess.run(
        [Path(sys.executable).with_name(command), *map(str, arguments)],
        env={**os.environ, **{name: str(value) for name, value in env.items()}},
        capture_output=True,
        text=True,
    )


def fake_distribution(folder, name, version, entry_points=""):
    """Metadata that makes `name` look installed once `folder` is on the path."""
    metadata = folder / f"{name}-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (metadata / "entry_points.txt").write_text(entry_points)
    return folder


def vllm_with_a_name_changed(site, file, name):
    """Links the installed vLLM into `site`, with that name changed in one file."""
    source, target = Path(find_spec("vllm").origin).parent, site / "vllm"
    for part in Path(file).parts:
        target.mkdir()
        for other in source.iterdir():
            if other.name not in (part, "__pycache__"):
                (target / other.name).symlink_to(other)
        source, target = source / part, target / part
    target.write_text(source.read_text().replace(name, f"{name}_renamed"))
