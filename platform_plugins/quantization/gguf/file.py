"""A GGUF model: one file, or all the parts of a split one."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from gguf import Keys

from platform_plugins.kernels.quantized.dequantize import FLOAT_TYPES
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf.header import Header, TensorInfo, read_header
from platform_plugins.quantization.gguf.reference import SPLIT_NAME

_PART = Keys.Split.LLM_KV_SPLIT_NO
_NUM_PARTS = Keys.Split.LLM_KV_SPLIT_COUNT
_NUM_TENSORS = Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT


class GgufFile:
    """`path` is any one of the parts. Only headers are read until `read` is called."""

    def __init__(self, path: Path, watch_tensor: "Watcher | None" = None) -> None:
        self.path, self.watch_tensor = path, watch_tensor
        self.tensors: dict[str, TensorInfo] = {}
        self._mapped: dict[Path, torch.Tensor] = {}
        headers = _read_parts(path)
        self.metadata = headers[0].metadata
        self.digest = hashlib.sha256(
            "".join(header.digest for header in headers).encode()
        ).hexdigest()
        with naming(path):
            for tensor in (tensor for header in headers for tensor in header.tensors):
                if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise CheckpointError(f"the tensor {tensor.name} appears twice.")
            count = len(self.tensors)
            if len(headers) > 1 and self.metadata.integer(_NUM_TENSORS) != count:
                raise self.metadata.refusal(
                    _NUM_TENSORS, f"{count}, the number of tensors in the parts"
                )

    @property
    def is_quantized(self) -> bool:
        return any(info.encoding not in FLOAT_TYPES for info in self.tensors.values())

    @property
    def is_float16(self) -> bool:
        """Its norms and other small tensors are float32."""
        return {info.type.name for info in self.tensors.values()} - {"F32"} == {"F16"}

    def read(self, name: str) -> torch.Tensor:
        """uint8 [..., bytes in a row]: a view of the mapped file."""
        info = self.tensors[name]
        if info.path not in self._mapped:
            self._mapped[info.path] = torch.from_file(
                str(info.path),
                shared=False,
                size=info.path.stat().st_size,
                dtype=torch.uint8,
                device="cpu",
            )
        data = self._mapped[info.path][info.offset : info.offset + info.nbytes]
        rows = data.view(*info.shape[:-1], -1)
        if self.watch_tensor:
            self.watch_tensor(self, info, rows)
        return rows

    def unmap(self) -> None:
        """The pages that were read go with the last view of them."""
        self._mapped.clear()


Watcher = Callable[[GgufFile, TensorInfo, torch.Tensor], None]
"""It sees each tensor's bytes as they are read."""


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file's name in any refusal."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {path}: {error}") from None


def _read_parts(path: Path) -> list[Header]:
    with naming(path):
        given = read_header(path)
        # `llama-gguf-split --merge` leaves a count of 0.
        count = given.metadata.integer(_NUM_PARTS, 1, low=0, high=0xFFFF)
        if count <= 1:
            return [given]
        name = SPLIT_NAME.fullmatch(path.name)
        if name is None:
            raise CheckpointError(
                f"it is one of {count} parts, which must keep names like "
                f"model-00001-of-{count:05}.gguf."
            )
    headers = []
    for index in range(count):
        part = path.with_name(f"{name['stem']}-{index + 1:05}-of-{count:05}.gguf")
        with naming(part):
            if not part.is_file():
                raise CheckpointError(
                    f"part {index + 1} of {count} is missing. Put all the parts in "
                    "one folder."
                )
            header = given if part == path else read_header(part)
            for key, wanted in ((_PART, index), (_NUM_PARTS, count)):
                if header.metadata.get(key) != wanted:
                    raise header.metadata.refusal(key, f"{wanted}, as its name says")
        headers.append(header)
    return headers
