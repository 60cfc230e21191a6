"""A matrix of 4-bit or 8-bit integers, in the vendor's layout."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu

from ascend_plugin.gemm.conversion import as_nibbles, convert
from ascend_plugin.gemm.grouped import multiply_experts
from ascend_plugin.gemm.limits import GROUP_MULTIPLE, MAX_SIDE
from ascend_plugin.gemm.repack import INT4_PER_WORD, nibble_masks, repack, unpack
from platform_plugins.kernels.quantized.weight import INT4, INT8, PackedWeight

Piece = tuple[slice, torch.Tensor, torch.Tensor, torch.Tensor | None]
"""A range of the inputs, with its codes, scales and offsets."""

_FLOAT32_SLICE = 1 << 23  # weights that are unpacked at a time


def _matmul(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    group_size: int,
) -> torch.Tensor:
    return torch_npu.npu_weight_quant_batchmatmul(
        x,
        codes,
        scales,
        offsets,
        bias=bias,
        antiquant_group_size=group_size,
        inner_precise=0,
    )


# vllm-ascend's compiler, npugraph_ex, raises an AttributeError when it sees the
# vendor's operator in a graph. It does so in torch-npu 2.12 to 2.14.
_opaque_matmul = torch.library.custom_op(
    "platform_plugins::ascend_matmul", _matmul, mutates_args=()
)


@_opaque_matmul.register_fake
def _matmul_shape(
    x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, *_: Any
) -> torch.Tensor:
    return x.new_empty(x.shape[0], scales.shape[-1])


class IntegerMatrix(torch.nn.Module):
    """`Panels` on the device."""

    scales: torch.Tensor
    offsets: torch.Tensor | None
    masks: torch.Tensor

    def __init__(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        super().__init__()
        device, held = weight.data.device, convert(weight, dtype)
        # The grouped matmul takes 8 bits only with one scale to a row.
        self._reads_twice = bool(held.num_experts) and (
            held.encoding == INT8 and held.group_size != held.in_features
        )
        held = as_nibbles(held) if self._reads_twice else held
        panels = repack(held, dtype)
        self._out_features, self._in_features = held.out_features, held.in_features
        self._group_size, self._width = held.group_size, panels.scales.shape[-1]
        self._is_int4 = held.encoding == INT4
        self._step = self._inputs_within(MAX_SIDE)

        def keep(name: str, tensor: torch.Tensor | None) -> Any:
            tensor = None if tensor is None else tensor.to(device)
            self.register_buffer(name, tensor, persistent=False)
            return tensor

        keep("scales", panels.scales)
        keep("offsets", panels.offsets)
        # Made here, since a graph cannot capture their copy from the host.
        keep("masks", nibble_masks())
        # A storage for each launch: the matmuls misread int4 that starts at an offset.
        launches = [p.split(self._step) for p in panels.codes]
        self._codes: list[list[torch.Tensor]] = [
            [keep(f"codes_{i}_{j}", codes) for j, codes in enumerate(panel)]
            for i, panel in enumerate(
                [[panels.codes]] if held.num_experts else launches
            )
        ]

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        num_panels = len(self._codes)
        if bias is not None:
            bias = bias.to(torch.float32 if x.dtype == torch.bfloat16 else x.dtype)
            if padding := num_panels * self._width - self._out_features:
                bias = F.pad(bias, (0, padding))
            bias = bias.reshape(num_panels, self._width)
        return self._join(
            [
                self._multiply_panel(x, panel, None if bias is None else bias[panel])
                for panel in range(num_panels)
            ]
        )

    def multiply_in_float32(self, x: torch.Tensor) -> torch.Tensor:
        outputs, step = [], self._inputs_within(_FLOAT32_SLICE // self._width)
        for panel in range(len(self._codes)):
            sums = x.new_zeros(len(x), self._width)
            for inputs, codes, scales, offsets in self._pieces(panel, step):
                sums += x[:, inputs] @ self._unpack(codes, scales, offsets)
            outputs.append(sums)
        return self._join(outputs)

    def multiply_experts(
        self, x: torch.Tensor, expert_ids: torch.Tensor
    ) -> torch.Tensor:
        # With one group to a row, the operator wants no axis for groups.
        scales = self.scales.squeeze(1)
        offsets = None if self.offsets is None else self.offsets.squeeze(1)
        x = torch.cat((x, x), dim=1) if self._reads_twice else x
        products = multiply_experts(x, expert_ids, self._codes[0][0], scales, offsets)
        return self._join([products])

    def lookup(self, token_ids: torch.Tensor) -> torch.Tensor:
        columns = token_ids % self._width
        rows = self._columns(0, columns)
        for panel in range(1, len(self._codes)):
            is_here = token_ids >= panel * self._width
            rows = torch.where(is_here, self._columns(panel, columns), rows)
        return rows.T.contiguous()

    def _columns(self, panel: int, columns: torch.Tensor) -> torch.Tensor:
        words = columns // INT4_PER_WORD if self._is_int4 else columns
        codes = torch.cat([part.index_select(1, words) for part in self._codes[panel]])
        if self._is_int4:
            codes = unpack(codes, self.masks[columns % INT4_PER_WORD])
        groups = codes.float().unflatten(0, (-1, self._group_size))
        if self.offsets is not None:
            groups = groups + self.offsets[panel].index_select(1, columns)[:, None]
        scales = self.scales[panel].index_select(1, columns)
        return (groups * scales[:, None]).flatten(0, 1)

    def _multiply_panel(
        self, x: torch.Tensor, panel: int, bias: torch.Tensor | None
    ) -> torch.Tensor:
        multiply = _opaque_matmul if torch.compiler.is_compiling() else _matmul
        products = [
            multiply(
                x[:, inputs].contiguous(),
                codes,
                scales,
                offsets,
                None if inputs.start else bias,
                self._group_size if len(scales) > 1 else 0,
            )
            for inputs, codes, scales, offsets in self._pieces(panel, self._step)
        ]
        if len(products) == 1:
            return products[0]
        # The operator has no wider output, so each of these was narrowed already.
        return torch.stack(products).float().sum(dim=0).to(x.dtype)

    def _inputs_within(self, limit: int) -> int:
        """How many inputs to take at a time, so as to cut between groups."""
        total, size = self._in_features, self._group_size
        unit = GROUP_MULTIPLE if size == total else size
        return total if total <= limit else max(1, limit // unit) * unit

    def _pieces(self, panel: int, step: int) -> Iterator[Piece]:
        start, size = 0, self._group_size
        for launch in self._codes[panel]:
            for codes in (launch,) if step >= len(launch) else launch.split(step):
                inputs = slice(start, start := start + len(codes))
                groups = slice(inputs.start // size, -(-inputs.stop // size))
                offsets = None if self.offsets is None else self.offsets[panel, groups]
                yield inputs, codes, self.scales[panel, groups], offsets

    def _unpack(
        self, codes: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor | None
    ) -> torch.Tensor:
        if self._is_int4:
            codes = unpack(codes[..., None], self.masks)
        groups = codes.float().reshape(len(scales), -1, self._width)
        if offsets is not None:
            groups += offsets.float()[:, None]
        return (groups * scales.float()[:, None]).flatten(0, 1)

    def _join(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        """Side by side, without the padding."""
        last = outputs[-1][:, : self._out_features - (len(outputs) - 1) * self._width]
        if len(outputs) == 1:
            return last.contiguous()
        return torch.cat([*outputs[:-1], last], dim=1)
