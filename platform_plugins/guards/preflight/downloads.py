"""Shows a checkpoint's tensors to a `HoleFinder`, and names a file with a hole."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from vllm.distributed import get_tensor_model_parallel_rank

from platform_plugins.guards.preflight.findings import harmless
from platform_plugins.guards.preflight.holes import HoleFinder
from platform_plugins.kernels.quantized.dequantize import FLOAT_TYPES
from platform_plugins.quantization.files import AGAIN, names_in

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

    from platform_plugins.quantization.gguf.file import GgufFile
    from platform_plugins.quantization.gguf.header import TensorInfo

_LAYER = re.compile(r"(?:^blk|^model\.layers|language_model\.layers)\.(\d+)\.")


class DownloadCheck:
    def __init__(
        self, config: VllmConfig, model: ModelConfig, report: Callable[[str], None]
    ) -> None:
        parallel = config.parallel_config
        self._report, self._is_done = report, False
        self._gguf_files: set[GgufFile] = set()
        self._finder = HoleFinder()
        # Probing what a rank does not load would read it from the disk for nothing.
        if model is config.model_config and not parallel.enable_expert_parallel:
            rank = get_tensor_model_parallel_rank()
            self._finder = HoleFinder(rank, parallel.tensor_parallel_size)
        self._own_layers = None
        if model is config.model_config and parallel.pipeline_parallel_size > 1:
            self._own_layers = range(*model.get_layers_start_end_indices(parallel))

    def watch(
        self, tensors: Iterable[tuple[str, torch.Tensor]], files: Sequence[str]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors:
            if proof := self._inspect(name, tensor):
                holders = (file for file in files if name in names_in(Path(file)))
                self._blame(next(holders, "the checkpoint"), proof)
            yield name, tensor

    def inspect_gguf(
        self, file: GgufFile, info: TensorInfo, rows: torch.Tensor
    ) -> None:
        self._gguf_files.add(file)
        rows = rows.view(FLOAT_TYPES.get(info.encoding, torch.uint8))
        if proof := self._inspect(info.name, rows):
            self._blame(str(info.path), proof)

    def check_tails(self, files: Sequence[str]) -> None:
        """Call it once every tensor has gone by."""
        if self._is_done or not self._finder.has_zero_matrix:
            return
        in_order = defaultdict(list, {file: names_in(Path(file)) for file in files})
        for gguf in self._gguf_files:
            for info in sorted(gguf.tensors.values(), key=lambda info: info.offset):
                in_order[str(info.path)].append(info.name)
        if found := self._finder.zero_tail(in_order):
            self._blame(*found)

    def _inspect(self, name: str, tensor: torch.Tensor) -> str | None:
        layer = self._own_layers is not None and _LAYER.search(name)
        if self._is_done or (layer and int(layer[1]) not in (self._own_layers or ())):
            return None
        self._is_done = True  # a check that fails is logged only once
        with harmless():
            proof = self._finder.inspect(name, tensor)
            self._is_done = False
            return proof
        return None

    def _blame(self, file: str, proof: str) -> None:
        self._is_done = True
        self._report(f"{file} has a hole, as from a broken download: {proof}. {AGAIN}")
