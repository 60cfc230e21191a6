"""The quantized GEMM that runs panels.c.

PyTorch's own int4 and int8 kernels are not used: they are fast only in bfloat16, and
then they round the scales to it.
"""

import torch

from cpu_plugin.native.compiler import TYPES
from cpu_plugin.quantized import library, panels
from cpu_plugin.quantized.rows import READABLE
from platform_plugins.kernels.quantized.gemm import QuantizedGemm
from platform_plugins.kernels.quantized.weight import PackedWeight
from platform_plugins.log import get_logger

logger = get_logger(__name__)

_BAD_INDEX, _NO_MEMORY = 1, 2
# A small input is rounded as coarsely as the largest one beside it, and its weight
# multiplies that error. From about this spread on, one weight adds more to an output's
# error than float16's rounding of a whole row does.
_WIDEST_SPREAD = 128


class NativeGemm(QuantizedGemm):
    """Decodes weights exactly, in registers. pairs.h says how it rounds inputs."""

    codes: torch.Tensor
    headers: torch.Tensor

    def __init__(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        super().__init__(weight, dtype)
        format = panels.format_of(weight)
        packed = panels.pack(weight, library.load(format).lanes)
        self.layout = packed.layout
        self._needs_floats = packed.scale_spread > _WIDEST_SPREAD
        if self._needs_floats:
            logger.info(
                "A layer of %d x %d multiplies in floats, which is slower than in "
                "integers: its largest scale is %.0f times a typical one.",
                self.out_features,
                self.in_features,
                packed.scale_spread,
            )
        self.register_buffer("codes", packed.codes, persistent=False)
        self.register_buffer("headers", packed.headers, persistent=False)
        # Module finds a buffer slowly, and these never move or change.
        self._weight = (format, self.layout, self.codes, self.headers)

    @classmethod
    def objection(cls, weight: PackedWeight, dtype: torch.dtype) -> str | None:
        if weight.data.device.type != "cpu":
            return "runs only on the CPU"
        if weight.encoding.name not in READABLE:
            return f"does not read {weight.encoding.name}"
        if weight.in_features % panels.COLUMN_MULTIPLE:
            return f"needs a multiple of {panels.COLUMN_MULTIPLE} input features"
        if weight.scales is not None and weight.group_size % panels.GROUP_MULTIPLE:
            return f"needs a group size that is a multiple of {panels.GROUP_MULTIPLE}"
        if weight.scales is not None and weight.scales.dtype not in panels.SCALE_DTYPES:
            return f"does not read scales in {weight.scales.dtype}"
        return library.why_unavailable(panels.format_of(weight))

    def forward(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias is {tuple(bias.shape)}, not ({self.out_features},)")
        return self._product(x, bias, None, out_dtype or x.dtype)

    def forward_experts(
        self, x: torch.Tensor, expert_ids: torch.Tensor
    ) -> torch.Tensor:
        if expert_ids.shape != x.shape[:1]:
            raise ValueError(f"{tuple(expert_ids.shape)} expert ids for {len(x)} rows")
        return self._product(x, None, expert_ids, x.dtype)

    def lookup(self, token_ids: torch.Tensor) -> torch.Tensor:
        run = _look_up_op if torch.compiler.is_compiling() else _look_up
        wide = run(token_ids, *self._weight, self.in_features)
        return wide.to(dtype=self.dtype)

    def _product(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        expert_ids: torch.Tensor | None,
        out_dtype: torch.dtype,
    ) -> torch.Tensor:
        if x.ndim != 2 or x.size(1) != self.in_features:
            raise ValueError(f"x is {tuple(x.shape)}, not (tokens, {self.in_features})")
        if self._needs_floats:
            x = x.float()
        # Dispatching an operator takes as long as a small layer's arithmetic.
        run = _multiply_op if torch.compiler.is_compiling() else _multiply
        return run(x, bias, expert_ids, *self._weight, self.out_features, out_dtype)


def _multiply(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    expert_ids: torch.Tensor | None,
    format: str,
    layout: torch.Tensor,
    codes: torch.Tensor,
    headers: torch.Tensor,
    out_features: int,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    x = x.contiguous()
    bias = None if bias is None else bias.contiguous()
    ids = None if expert_ids is None else expert_ids.long().contiguous()
    num_tokens = x.size(0)
    out = x.new_empty(num_tokens, out_features, dtype=out_dtype)
    status = library.load(format).multiply_as(
        layout.data_ptr(),
        codes.data_ptr(),
        headers.data_ptr(),
        x.data_ptr(),
        None if bias is None else bias.data_ptr(),
        out.data_ptr(),
        None if ids is None else ids.data_ptr(),
        num_tokens,
        1 if ids is None else codes.shape[0],
        TYPES[x.dtype],
        0 if bias is None else TYPES[bias.dtype],
        TYPES[out_dtype],
        torch.get_num_threads(),
    )
    if status == _BAD_INDEX:
        raise IndexError(f"an expert id is not between -1 and {codes.shape[0] - 1}")
    if status == _NO_MEMORY:
        raise MemoryError(f"no memory to arrange {num_tokens} rows of the input")
    return out


def _look_up(
    token_ids: torch.Tensor,
    format: str,
    layout: torch.Tensor,
    codes: torch.Tensor,
    headers: torch.Tensor,
    in_features: int,
) -> torch.Tensor:
    ids = token_ids.long().contiguous()
    rows = ids.new_empty((*ids.shape, in_features), dtype=torch.float32)
    pointers = (tensor.data_ptr() for tensor in (layout, codes, headers, ids, rows))
    if library.load(format).look_up(*pointers, ids.numel()) == _BAD_INDEX:
        raise IndexError("a token id is outside the embedding")
    return rows


_multiply_op = torch.library.custom_op(
    "cpu_plugin::multiply", _multiply, mutates_args=()
)
_look_up_op = torch.library.custom_op("cpu_plugin::look_up", _look_up, mutates_args=())
_multiply_op.register_fake(
    lambda x, *args: x.new_empty((x.shape[0], args[-2]), dtype=args[-1])
)
_look_up_op.register_fake(
    lambda ids, *args: ids.new_empty((*ids.shape, args[-1]), dtype=torch.float32)
)
