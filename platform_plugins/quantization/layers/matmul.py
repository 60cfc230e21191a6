"""A layer's packed weights, each behind the kernel that was chosen for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest

import torch
from vllm.config import get_current_vllm_config
from vllm.utils.torch_utils import set_default_torch_dtype

from platform_plugins.host import host
from platform_plugins.kernel_choice import choose_declared
from platform_plugins.kernels.quantized.gemm import QuantizedGemm
from platform_plugins.kernels.quantized.portable import PortableGemm
from platform_plugins.kernels.quantized.weight import PackedWeight, join_rows
from platform_plugins.options import options_of
from platform_plugins.quantization.errors import CheckpointError

_OTHER_LAYOUT = "its new weights are not quantized as its old ones were"
_verdicts: dict[object, str | None] = {}


def attach(owner: torch.nn.Module, name: str, module: torch.nn.Module) -> None:
    """A submodule that is also a plain attribute, which is far quicker to look up."""
    setattr(owner, name, module)
    vars(owner)[name] = module


def hold(
    layer: torch.nn.Module,
    name: str,
    weights: Sequence[PackedWeight],
    dtype: torch.dtype,
) -> None:
    """New weights go into the old ones' memory, which graphs and compiled code read."""
    if (held := getattr(layer, name, None)) is None:
        attach(layer, name, held := PackedMatmul(weights, dtype))
        for module in held.modules():
            module._skip_layerwise_reload = True  # type: ignore[assignment]
        return
    pairs = []
    for part, weight in zip_longest(held.parts, join_rows(weights)):
        if part is None or weight is None:
            raise CheckpointError(_OTHER_LAYOUT)
        gemm = type(part.gemm)(replace(weight, input_order=None), dtype)
        pairs += [
            (part.input_order, weight.input_order),
            *zip_longest(part.gemm.buffers(), gemm.buffers()),
        ]
    if any(_layout(old) != _layout(new) for old, new in pairs):
        raise CheckpointError(_OTHER_LAYOUT)
    with torch.inference_mode():
        for old, new in pairs:
            if old is not None:
                old.copy_(new)


def _layout(tensor: torch.Tensor | None) -> object:
    return tensor is not None and (tensor.shape, tensor.dtype)


class Part(torch.nn.Module):
    """One weight, with the reordering of its input if it needs one."""

    input_order: torch.Tensor | None
    gemm: QuantizedGemm

    def __init__(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        super().__init__()
        if weight.input_order is None:
            self.input_order = None  # a buffer is slower to look up
        else:
            self.register_buffer("input_order", weight.input_order, persistent=False)
        weight = replace(weight, input_order=None)
        self.num_experts, self.device = weight.num_experts, weight.data.device
        self.choice, gemm = choose_declared(
            f"{weight.encoding.name} weights",
            host().hardware().quantized_gemms,
            options_of(get_current_vllm_config()).gemm_kernel,
            lambda gemm: gemm.objection(weight, dtype),
            lambda gemm: _check_once(gemm, weight, dtype),
        )
        attach(self, "gemm", gemm(weight, dtype))

    def forward(
        self, x: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype | None
    ) -> torch.Tensor:
        if self.input_order is not None:
            x = x.index_select(1, self.input_order)
        return self.gemm.forward(x, bias, out_dtype)

    def forward_experts(
        self, x: torch.Tensor, expert_ids: torch.Tensor
    ) -> torch.Tensor:
        if self.input_order is not None:
            x = x.gather(1, self.input_order[expert_ids].long())
        return self.gemm.forward_experts(x, expert_ids)


class PackedMatmul(torch.nn.Module):
    """Weights that lie one below the other, as Q, K and V do."""

    def __init__(self, weights: Sequence[PackedWeight], dtype: torch.dtype) -> None:
        super().__init__()
        weights = join_rows(weights)
        self.sizes = [weight.out_features for weight in weights]
        self.reorders_input = any(weight.input_order is not None for weight in weights)
        self.parts = [Part(weight, dtype) for weight in weights]
        self.registered = torch.nn.ModuleList(self.parts)

    def forward(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        # Uncompiled, each view and `Module.__call__` shows in a small model's rate.
        is_flat = x.ndim == 2
        rows = x if is_flat else x.reshape(-1, x.shape[-1])
        if len(self.parts) == 1:
            out = self.parts[0].forward(rows, bias, out_dtype)
        else:
            biases = (
                [None] * len(self.sizes) if bias is None else bias.split(self.sizes)
            )
            pairs = zip(self.parts, biases, strict=True)
            out = _side_by_side([part.forward(rows, b, out_dtype) for part, b in pairs])
        return out if is_flat else out.view(*x.shape[:-1], out.shape[1])

    def forward_experts(
        self, x: torch.Tensor, expert_ids: torch.Tensor
    ) -> torch.Tensor:
        return _side_by_side(
            [part.forward_experts(x, expert_ids) for part in self.parts]
        )


def _side_by_side(outputs: list[torch.Tensor]) -> torch.Tensor:
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


def _check_once(
    gemm: type[QuantizedGemm], weight: PackedWeight, dtype: torch.dtype
) -> str | None:
    from platform_plugins.kernels.conformance import check_gemm, check_layer

    kind = (gemm, dtype, weight.encoding, weight.group_size, weight.zeros is None)
    checks: dict[object, Callable[..., str | None]] = {kind: check_gemm}
    # The portable kernel is that check's reference.
    if not (weight.data.is_cpu or gemm is PortableGemm):
        checks[kind, tuple(weight.data.shape)] = check_layer
    for key, check in checks.items():
        if key not in _verdicts:
            with torch.device("cpu"), set_default_torch_dtype(torch.float32):
                _verdicts[key] = check(gemm, weight, dtype)
        if failure := _verdicts[key]:
            return failure
    return None
