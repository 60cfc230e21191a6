"""A matrix of 4-bit or 8-bit integers, in the vendor's layout."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
import torch_npu

from ascend_plugin.gemm.grouped import multiply_experts
from ascend_plugin.gemm.limits import GROUP_MULTIPLE, MAX_SIDE
from ascend_plugin.gemm.repack import INT4_PER_WORD, int4_at, repack
from platform_plugins.kernels.quantized.weight import PackedWeight

Piece = tuple[slice, torch.Tensor, torch.Tensor, torch.Tensor | None]
"""A range of the inputs, with its codes, scales and offsets."""

_FLOAT32_SLICE = 1 << 23  # weights that are unpacked at a time


class IntegerMatrix(torch.nn.Module):
    """The buffers are those of `Panels`."""

    codes: torch.Tensor
    scales: torch.Tensor
    offsets: torch.Tensor | None

    def __init__(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        super().__init__()
        for name, tensor in vars(repack(weight, dtype)).items():
            self.register_buffer(name, tensor, persistent=False)
        self._out_features = weight.out_features
        self._in_features = weight.in_features
        self._group_size = weight.group_size
        self._width = self.scales.shape[-1]
        self._is_int4 = self.codes.dtype == torch.int32

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        num_panels = len(self.codes)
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
        outputs = []
        for panel in range(len(self.codes)):
            sums = x.new_zeros(len(x), self._width)
            pieces = self._pieces(panel, _FLOAT32_SLICE // self._width)
            for inputs, codes, scales, offsets in pieces:
                sums += x[:, inputs] @ self._unpack(codes, scales, offsets)
            outputs.append(sums)
        return self._join(outputs)

    def multiply_experts(
        self, x: torch.Tensor, expert_ids: torch.Tensor
    ) -> torch.Tensor:
        # With one group to a row, the operator wants no axis for groups.
        scales = self.scales.squeeze(1)
        offsets = None if self.offsets is None else self.offsets.squeeze(1)
        products = multiply_experts(x, expert_ids, self.codes, scales, offsets)
        return self._join([products])

    def lookup(self, token_ids: torch.Tensor) -> torch.Tensor:
        panels, columns = token_ids // self._width, token_ids % self._width
        if self._is_int4:
            words = self.codes[panels, :, columns // INT4_PER_WORD]
            codes = int4_at(words, (columns % INT4_PER_WORD * 4).int()[:, None])
        else:
            codes = self.codes[panels, :, columns]
        groups = codes.float().unflatten(1, (-1, self._group_size))
        if self.offsets is not None:
            groups = groups + self.offsets[panels, :, columns].float()[..., None]
        return (groups * self.scales[panels, :, columns].float()[..., None]).flatten(1)

    def _multiply_panel(
        self, x: torch.Tensor, panel: int, bias: torch.Tensor | None
    ) -> torch.Tensor:
        products = [
            torch_npu.npu_weight_quant_batchmatmul(
                x[:, inputs].contiguous(),
                codes,
                scales,
                offsets,
                bias=None if inputs.start else bias,
                antiquant_group_size=self._group_size if len(scales) > 1 else 0,
                inner_precise=0,
            )
            for inputs, codes, scales, offsets in self._pieces(panel, MAX_SIDE)
        ]
        if len(products) == 1:
            return products[0]
        # The operator has no wider output, so each of these was narrowed already.
        return torch.stack(products).float().sum(dim=0).to(x.dtype)

    def _pieces(self, panel: int, limit: int) -> Iterator[Piece]:
        """Cuts a panel, between groups, into runs of at most about `limit` inputs."""
        total, size = self._in_features, self._group_size
        unit = GROUP_MULTIPLE if size == total else size
        step = total if total <= limit else max(1, limit // unit) * unit
        for start in range(0, total, step):
            inputs = slice(start, start + step)
            groups = slice(start // size, -(-inputs.stop // size))
            offsets = None if self.offsets is None else self.offsets[panel, groups]
            yield inputs, self.codes[panel, inputs], self.scales[panel, groups], offsets

    def _unpack(
        self, codes: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor | None
    ) -> torch.Tensor:
        if self._is_int4:
            codes = torch.stack([int4_at(codes, bit) for bit in range(0, 32, 4)], -1)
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
