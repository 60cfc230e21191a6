"""Checks a local checkpoint's files, since vLLM's error would not say which is bad."""

import os
from pathlib import Path

from safetensors import SafetensorError, safe_open

from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.formats.settings import parse_settings


def refuse_damaged_files(folder: Path) -> None:
    """Reads only the headers, which safetensors holds to the size of each file."""
    index = folder / "model.safetensors.index.json"
    names = {"model.safetensors"}
    if index.is_file():
        files = parse_settings(index.read_bytes(), str(index)).get("weight_map")
        if not isinstance(files, dict) or set(map(type, files.values())) - {str}:
            raise CheckpointError(
                f"{index} needs a weight_map from tensors to the names of files."
            )
        names = set(files.values())
    for file in filter(os.path.isfile, (folder / name for name in sorted(names))):
        try:
            safe_open(file, framework="pt")
        except SafetensorError as error:
            raise CheckpointError(
                f"{file} ({file.stat().st_size} bytes) is truncated or damaged: "
                f"{error}. Download or copy it again."
            ) from error
