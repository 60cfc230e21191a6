"""A checkpoint's weights, one at a time, under the names that they have unquantized."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from platform_plugins.quantization.files import load_pickle, names_in
from platform_plugins.quantization.formats.settings import parse_settings
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.layout import Change
from platform_plugins.quantization.gguf.vision import PATH_KEY, multimodal_name
from platform_plugins.quantization.gguf.weights import (
    Plan,
    plan_weights,
    stream_weights,
)
from platform_plugins.reference import Unavailable, formats

WEIGHT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
EVERYTHING = slice(None)


class Checkpoint(ABC):
    names: Collection[str]
    files: Collection[Path]
    settings: Mapping[str, Any] = {}
    """Of its quantization."""

    def is_quantized(self, name: str) -> bool:
        return False

    @abstractmethod
    def read(self, name: str, rows: slice = EVERYTHING) -> torch.Tensor:
        """Floating-point values come in float32."""


class FolderCheckpoint(Checkpoint):
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self.files, self.settings = _weight_files(folder), settings
        self._file_of = {name: file for file in self.files for name in names_in(file)}
        by_module: dict[str, set[str]] = defaultdict(set)
        for name in self._file_of:
            module, _, leaf = name.rpartition(".")
            by_module[module].add(leaf)
        self._quantized = {
            m: n for m, n in by_module.items() if formats.is_quantized(n)
        }
        self.names = {self._plain_name(name) for name in self._file_of} - {""}
        self._last: tuple[str, torch.Tensor] | None = None

    def is_quantized(self, name: str) -> bool:
        return name.removesuffix(".weight") in self._quantized

    def read(self, name: str, rows: slice = EVERYTHING) -> torch.Tensor:
        if f"{name}_blocks" in self._file_of:  # gpt-oss's experts
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            parts = (self._stored(f"{name}_{p}", rows) for p in ("blocks", "scales"))
            return convert_moe_packed_tensors(*parts, dtype=torch.float32)
        if self.is_quantized(name):
            return self._dequantized(name.removesuffix(".weight"))[rows]
        stored = self._stored(name, rows)
        if stored.element_size() == 1 and stored.dtype != torch.bool:
            raise Unavailable(f"it cannot read {name}, which is of {stored.dtype}")
        return stored.float() if stored.is_floating_point() else stored

    def _plain_name(self, name: str) -> str:
        """Empty for what only helps to decode another tensor."""
        module, _, leaf = name.rpartition(".")
        if module in self._quantized and leaf != "bias":
            return f"{module}.weight" if leaf in formats.MATRICES else ""
        if leaf.endswith("_proj_scales"):
            return ""
        return name.removesuffix("_blocks")

    def _dequantized(self, module: str) -> torch.Tensor:
        """It keeps the last, since a head is read in several pieces."""
        if self._last is None or self._last[0] != module:
            self._last = None
            leaves = self._quantized[module]
            tensors = {leaf: self._stored(f"{module}.{leaf}") for leaf in leaves}
            self._last = module, formats.dequantize(tensors, self.settings)
        return self._last[1]

    def _stored(self, name: str, rows: slice = EVERYTHING) -> torch.Tensor:
        """A copy, so that the pages of the file that it has read can go."""
        file = self._file_of[name]
        if file.suffix == ".bin":
            whole = load_pickle(file)[name]
        else:
            with safe_open(file, framework="pt") as opened:
                whole = opened.get_tensor(name)
        return (whole if rows == EVERYTHING else whole[rows]).clone()


class GgufCheckpoint(Checkpoint):
    """Names and the order of rows are our loader's. The values are the format's own
    library's."""

    def __init__(self, path: Path, config: Any) -> None:
        self._file = GgufFile(path)
        self._has_vision = bool(getattr(config, PATH_KEY, None))
        self.files = {info.path for info in self._file.tensors.values()}
        self._plans: dict[str, Plan] = defaultdict(dict)
        # For a packed matrix, the loader leaves these to its layer.
        self._conversions: dict[str, Change] = {}
        plan = plan_weights(self._file, config.get_text_config())
        for source, targets in plan.items():
            layer = re.match(r"blk\.\d+", source)
            self._plans[layer[0] if layer else source][source] = targets
            self._conversions |= {
                self._name_of(t.name): t.convert for t in targets if t.convert
            }
        self._held: tuple[str, dict[str, torch.Tensor]] = "", {}
        self._plan_of = {
            name.replace(".qweight", ".weight"): key
            for key in self._plans
            for name in self._tensors(key)
            if not name.endswith((".qweight_type", ".qweight_factor"))
        }
        self.names = self._plan_of.keys()

    def read(self, name: str, rows: slice = EVERYTHING) -> torch.Tensor:
        tensors = self._tensors(self._plan_of[name])
        if name in tensors:
            return tensors[name][rows].clone()
        packed = name.replace(".weight", ".qweight")
        kind, convert = tensors[f"{packed}_type"], self._conversions.get(name)
        values = formats.dequantize_gguf(tensors[packed][rows], kind)
        values *= tensors[f"{packed}_factor"]
        return convert(values) if convert else values

    def _name_of(self, name: str) -> str:
        return multimodal_name(name) if self._has_vision else name

    def _tensors(self, key: str) -> dict[str, torch.Tensor]:
        """One layer's. Its matrices are still packed, and mostly views of the file."""
        if self._held[0] != key:
            self._file.unmap()
            weights = stream_weights(self._file, self._plans[key], True, torch.float32)
            self._held = key, {self._name_of(name): x for name, x in weights}
        return self._held[1]


def is_damaged(file: Path) -> bool:
    """The Hub's cache links a large file to one that is named after its hash."""
    blob = file.resolve()
    if blob.parent.name != "blobs" or not re.fullmatch("[0-9a-f]{64}", blob.name):
        return False
    with blob.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest() != blob.name


def _weight_files(folder: Path) -> list[Path]:
    first = next((folder / n for n in WEIGHT_FILES if (folder / n).is_file()), None)
    if first and first.suffix == ".json":
        index = parse_settings(first.read_bytes(), str(first))
        names = set(index["weight_map"].values())
        return [folder / name for name in sorted(names)]
    if files := sorted(folder.glob("*.safetensors")) or list(filter(None, [first])):
        return files
    raise Unavailable("it finds no safetensors or PyTorch files of this model")
