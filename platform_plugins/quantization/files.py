"""Checks a local checkpoint's files, since vLLM's error would not say which is bad."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from platform_plugins.quantization.errors import CheckpointError


def refuse_damaged_files(folder: Path) -> None:
    """Reads only the headers, which safetensors holds to the size of each file."""
    index = folder / "model.safetensors.index.json"
    names = {"model.safetensors"}
    if index.is_file():
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    for file in filter(Path.is_file, (folder / name for name in sorted(names))):
        try:
            safe_open(file, framework="pt")
        except SafetensorError as error:
            raise CheckpointError(
                f"{file} ({file.stat().st_size} bytes) is truncated or damaged: "
                f"{error}. Download or copy it again."
            ) from error
