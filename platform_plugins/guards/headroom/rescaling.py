"""Puts a plan into effect with multipliers around the layers, which can be undone.

`folding` then moves what it can of them into the weights.
"""

import inspect
import re
from abc import ABC, abstractmethod
from typing import Any

import torch
from vllm.config.utils import getattr_iter
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from platform_plugins.guards.shared.sites import STREAM, Plan, Role, Structure
from platform_plugins.guards.shared.tracing import Kind, epsilon_name
from platform_plugins.mixing import mix_into, unmix


class Rescaler(ABC):
    @abstractmethod
    def apply(self, plan: Plan) -> object:
        """Returns what compiled code would bake in, or None if there is nothing."""


def rescalers(
    structure: Structure, model: torch.nn.Module, starts_model: bool
) -> list[Rescaler]:
    found: list[Rescaler] = []
    for role in structure.values():
        kind = _RESCALERS.get(role.layer.kind)
        if kind and any(value.site for value in (*role.inputs, *role.outputs)):
            found.append(kind(role))
    if starts_model:
        found.append(StreamEntry(structure, model))
    if hasattr(model, "_set_deepstack_input_embeds"):
        found.append(JoiningFeatures(model))
    return found


class _ScaledLinear(torch.nn.Module):
    # The input takes the shrinking part, so that the matmul's own result fits.
    headroom_before: float
    headroom_after: tuple[float, ...]
    headroom_widths: list[int]

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.headroom_before != 1:
            x = x * self.headroom_before
        result = super().forward(x, *args, **kwargs)
        y = result[0] if isinstance(result, tuple) else result
        start = 0
        for width, factor in zip(self.headroom_widths, self.headroom_after):  # noqa: B905
            if factor != 1:
                y[..., start : start + width] *= factor
            start += width
        return result


class LinearRescaler(Rescaler):
    def __init__(self, role: Role) -> None:
        self.role = role
        self.folded = [1.0] * len(role.outputs)
        """For each shard, the factor that its weights hold."""
        self._bias: torch.Tensor | None = None

    def unfolded(self, plan: Plan) -> list[float]:
        """For each shard, the factor that the plan asks for beyond `folded`."""
        (source,) = self.role.inputs
        return [
            2.0 ** (source.shift(plan) - output.shift(plan)) / folded
            for output, folded in zip(self.role.outputs, self.folded, strict=True)
        ]

    def by_row(self, factors: list[float]) -> torch.Tensor:
        widths = torch.tensor(self.role.output_widths, device="cpu")
        rows = torch.tensor(factors, dtype=torch.float32, device="cpu")
        return rows.repeat_interleave(widths)

    def apply(self, plan: Plan) -> object:
        factors = self.unfolded(plan)
        before = min(1.0, *factors)
        after = [factor / before for factor in factors]
        shifts = [output.shift(plan) for output in self.role.outputs]
        self._scale_bias([2.0**-s / a for s, a in zip(shifts, after, strict=True)])
        if set(factors) == {1.0}:
            unmix(self.role.layer.module, _ScaledLinear)
            return None
        scaled = mix_into(self.role.layer.module, _ScaledLinear)
        scaled.headroom_before, scaled.headroom_after = before, tuple(after)
        scaled.headroom_widths = self.role.output_widths
        return factors

    def _scale_bias(self, factors: list[float]) -> None:
        bias = getattr(self.role.layer.base, "bias", None)
        unscaled = set(factors) == {1.0}
        if bias is None or (unscaled and self._bias is None):
            return
        original = bias.data.clone() if self._bias is None else self._bias
        bias.data.copy_(original * self.by_row(factors).to(bias.device))
        self._bias = None if unscaled else original


class _ScaledNorm(torch.nn.Module):
    headroom_after: float

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        norm: Any = self
        if not isinstance(norm, RMSNorm | GemmaRMSNorm):
            return super().forward(x) * self.headroom_after
        # All in float32, since Gemma 3's own result passes 65504 here.
        gain = (
            norm.weight.float() + isinstance(norm, GemmaRMSNorm)
        ) * self.headroom_after
        wide = x.float()
        mean_square = wide.square().mean(dim=-1, keepdim=True)
        return (wide * (mean_square + norm.variance_epsilon).rsqrt() * gain).to(x.dtype)


class NormRescaler(Rescaler):
    def __init__(self, role: Role) -> None:
        self._role = role
        self._name = epsilon_name(role.layer.module) or ""
        self._epsilon = getattr(role.layer.module, self._name)

    def apply(self, plan: Plan) -> object:
        norm = self._role.layer.module
        before = self._role.inputs[0].shift(plan)
        after = self._role.outputs[0].shift(plan)
        # Epsilon is added to a mean square. Left alone, it gives fluent nonsense.
        setattr(norm, self._name, self._epsilon * 4.0**-before)
        if after:
            mix_into(norm, _ScaledNorm).headroom_after = 2.0**-after
        else:
            unmix(norm, _ScaledNorm)
        return (before, after) if before or after else None


class _ScaledExperts(torch.nn.Module):
    headroom_after: float

    def forward_modular(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return super().forward_modular(*args, **kwargs) * self.headroom_after  # type: ignore[misc]

    def forward_monolithic(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return super().forward_monolithic(*args, **kwargs) * self.headroom_after  # type: ignore[misc]


class ExpertsRescaler(Rescaler):
    """Shrinks the up projections, and with them all that follows inside the experts."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self._inner = 0
        self._originals: list[torch.Tensor] = []

    def apply(self, plan: Plan) -> object:
        experts = self._role.layer.module
        inner = self._role.outputs[0].shift(plan)
        if hasattr(experts.quant_method, "up_factor"):
            experts.quant_method.up_factor = 2.0**-inner
        elif inner != self._inner:
            self._rewrite_up_projections(2.0**-inner)
        self._inner = inner
        if after := inner - self._role.joins.shift(plan):
            mix_into(experts, _ScaledExperts).headroom_after = 2.0**after
        else:
            unmix(experts, _ScaledExperts)
        return (inner, after) if inner or after else None

    def _rewrite_up_projections(self, factor: float) -> None:
        """vLLM's own kernels take no factor, so it goes in their weights or scales."""
        experts = self._role.layer.module
        size = experts.moe_config.intermediate_size_per_partition
        halves = [
            tensor.data.narrow(tensor.shape.index(2 * size, 1), size, size)
            for name, tensor in experts.named_parameters(recurse=False)
            if name.startswith("w13_")
            and tensor.dtype == torch.float16
            and 2 * size in tensor.shape[1:]
        ]
        # Kept on the host, and only for a layer that overflows.
        self._originals = self._originals or [h.to("cpu", copy=True) for h in halves]
        for half, original in zip(halves, self._originals, strict=True):
            half.copy_(original).mul_(factor)
        if factor == 1:
            self._originals = []


class _ScaledBlock(torch.nn.Module):
    headroom_before: float
    headroom_argument: int

    # Not `forward`, which vLLM's offloaders replace on the instance.
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        index, factor = self.headroom_argument, self.headroom_before
        if index < len(args):
            args = (*args[:index], args[index] * factor, *args[index + 1 :])
        else:
            kwargs["hidden_states"] = kwargs["hidden_states"] * factor
        return super().__call__(*args, **kwargs)


class StreamEntry(Rescaler):
    """Scales the first block's input, and not the embedding. That leaves a tied head
    alone, and takes in position embeddings, images and prompts given as vectors."""

    def __init__(self, structure: Structure, model: torch.nn.Module) -> None:
        self._block: torch.nn.Module | None = None
        blocks = (re.match(r".*?\.\d+(?=\.)", layer.name) for layer in structure)
        if first := next(filter(None, blocks), None):
            block = model.get_submodule(first[0])
            names = list(inspect.signature(type(block).forward).parameters)[1:]
            if "hidden_states" in names:
                self._block, self._argument = block, names.index("hidden_states")

    def apply(self, plan: Plan) -> object:
        if self._block is None:
            return None  # a plan that moves the stream then fails its check
        if not (shift := plan.get(STREAM, 0)):
            unmix(self._block, _ScaledBlock)
            return None
        scaled = mix_into(self._block, _ScaledBlock)
        scaled.headroom_before, scaled.headroom_argument = 2.0**-shift, self._argument
        return shift


class JoiningFeatures(Rescaler):
    """Scales the image features that are added to the stream between its blocks.

    It does so in their buffer, which compiled code and graphs only read.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._factor = 1.0

    def apply(self, plan: Plan) -> object:
        self._factor = 2.0 ** -plan.get(STREAM, 0)
        vars(self._model).pop("_set_deepstack_input_embeds", None)
        if self._factor != 1:
            self._model._set_deepstack_input_embeds = self._set
        return None

    def _set(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        result = type(model)._set_deepstack_input_embeds(model, *args, **kwargs)
        # vLLM's own models have the first name, and Transformers' backend the second.
        names = ("deepstack_input_embeds_num_tokens", "deepstack_num_tokens")
        if num_tokens := getattr_iter(model, names, 0):
            for level in model.deepstack_input_embeds:
                level[..., :num_tokens, :] *= self._factor
        return result


_RESCALERS: dict[Kind, Any] = {
    Kind.LINEAR: LinearRescaler,
    Kind.NORM: NormRescaler,
    Kind.EXPERTS: ExpertsRescaler,
}
