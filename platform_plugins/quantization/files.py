"""Checks a local checkpoint's files, since vLLM's error would not say which is bad."""

import os
import zipfile
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.formats.settings import parse_settings

_POINTER = b"version https://git-lfs"
_ZIP = b"PK\x03\x04"
AGAIN = "Download or copy it again"


def refuse_damaged_files(folder: Path) -> None:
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
        if damage := describe_damage(file):
            raise CheckpointError(f"{damage}.")


def describe_damage(file: Path) -> str | None:
    """It reads only headers, which safetensors and zip hold to the file's size."""
    with file.open("rb") as opened:
        start = opened.read(len(_POINTER))
    if start == _POINTER:
        return f"{file} is only a Git LFS pointer. Run `git lfs pull` in its folder"
    why = None
    if file.suffix == ".safetensors":
        try:
            safe_open(file, framework="pt")
        except SafetensorError as error:
            why = str(error)
    elif start.startswith(_ZIP) and not zipfile.is_zipfile(file):
        why = "its end is missing"
    elif not any(start):
        why = "it starts with zeros" if start else "it is empty"
    size = file.stat().st_size
    return why and f"{file} ({size} bytes) is truncated or damaged: {why}. {AGAIN}"


def names_in(file: Path) -> list[str]:
    """Its tensors, in their order there."""
    if file.suffix != ".safetensors":
        return list(load_pickle(file))
    with safe_open(file, framework="pt") as opened:
        return opened.offset_keys()


def load_pickle(file: Path) -> dict[str, torch.Tensor]:
    is_zip = zipfile.is_zipfile(file)  # only torch's newer format can be mapped
    return torch.load(file, map_location="cpu", weights_only=True, mmap=is_zip)


def mlx_tensors(names: Collection[str]) -> str | None:
    """Only MLX keeps `scales` beside a `weight`."""
    present = set(names)
    for name in names:
        if name.endswith(".scales") and name.replace(".scales", ".weight") in present:
            return (
                f"{name} is in MLX's quantized format, which vLLM does not read. Serve "
                "the original model, or an AWQ, GPTQ or GGUF copy of it"
            )
    return None
