"""vLLM's norm, rotary and SwiGLU layers, on a device's `FusedKernels`."""

from collections.abc import Iterator
from functools import partial

import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

# Imported so that its subclasses of the norms exist when we look for them.
from vllm.model_executor.models.transformers.fusers import rms_norm  # noqa: F401

from platform_plugins.engine.platforms.transformers_rotary import (
    FusedRotation,
    fuse_rotary_in_new_models,
)
from platform_plugins.kernel_choice import log_choice
from platform_plugins.kernels.fused_layers import FusedKernels, spread_angles

Normed = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class FusedRMSNorm(RMSNorm):
    kernels: FusedKernels

    def forward_oot(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> Normed:
        why = self.kernels.objection(x, residual)
        if self.variance_size_override is not None:
            why = "the fused operator takes the variance of every channel"
        if why:
            log_choice("RMSNorm", "plain torch", why)
            return self.forward_native(x, residual)
        weighted = self.pass_weight if residual is None else self.pass_weight_add
        weight = self.weight.data if weighted else None
        return _norm(self.kernels, x, residual, weight, self.variance_epsilon)


class FusedGemmaRMSNorm(GemmaRMSNorm):
    kernels: FusedKernels

    def forward_oot(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> Normed:
        if why := self.kernels.objection(x, residual):
            log_choice("RMSNorm", "plain torch", why)
            return self.forward_native(x, residual)
        # In bfloat16, 1 + 0.003 is 1.
        weight = self.weight.data.float() + 1
        return _norm(self.kernels, x, residual, weight, self.variance_epsilon)


class FusedSiluAndMul(SiluAndMul):
    kernels: FusedKernels

    def forward_oot(self, x: torch.Tensor) -> torch.Tensor:
        if why := self.kernels.objection(x):
            log_choice("SwiGLU", "plain torch", why)
            return self.forward_native(x)
        return self.kernels.swiglu(x)


class FusedRotaryEmbedding(RotaryEmbedding):
    kernels: FusedKernels

    def forward_oot(
        self,
        positions: torch.Tensor,
        query: torch.Tensor,
        key: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        positions = positions.flatten()
        if query.ndim == 2:
            positions = positions[: len(query)]
        if not len(positions):
            return query, key
        table = self._match_cos_sin_cache_dtype(query)
        num_heads = query.numel() // (len(positions) * self.head_size)
        if why := self.kernels.objection(query, key) or self.kernels.rotary_objection(
            num_heads, table.shape[-1], getattr(self, "mscale", 1.0)
        ):
            log_choice("rotary embeddings", "plain torch", why)
            return self.forward_native(positions, query, key)
        return self.rotate(positions, query, key, table)

    def rotate(
        self,
        positions: torch.Tensor,
        query: torch.Tensor,
        key: torch.Tensor | None,
        table: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        interleaved = not self.is_neox_style
        cos, sin = spread_angles(table.index_select(0, positions), interleaved)

        def rotate(x: torch.Tensor) -> torch.Tensor:
            heads = x.reshape(len(positions), -1, self.head_size)
            return self.kernels.rotate(heads, cos, sin, interleaved).view(x.shape)

        return rotate(query), None if key is None else rotate(key)


def replace_layers(
    kernels: FusedKernels,
    prefix: str,
    *mixins: type,
    rotary: type[FusedRotaryEmbedding] = FusedRotaryEmbedding,
    rotation: type[FusedRotation] = FusedRotation,
) -> None:
    """Call it once, before the model is built. `prefix` begins each class's name."""

    def register(stock: type[CustomOp], *bases: type, **own: object) -> type[CustomOp]:
        ours: type[CustomOp] = type(prefix + stock.__name__, bases, own)
        CustomOp.register_oot(ours, name=stock.__name__)
        # Registering renames it, after which "-rms_norm" in `custom_ops` would miss it.
        ours.name = stock.name
        return ours

    for stock, fused in (
        (RMSNorm, FusedRMSNorm),
        (GemmaRMSNorm, FusedGemmaRMSNorm),
        (SiluAndMul, FusedSiluAndMul),
        (RotaryEmbedding, rotary),
    ):
        ours = register(
            stock, *mixins, fused, kernels=kernels, forward_cpu=fused.forward_oot
        )
        # vLLM looks a replacement up by the exact class, so each subclass needs one.
        for cls in list(_same_arithmetic(stock)):
            register(cls, cls, ours)
        if stock is RotaryEmbedding:
            fuse_rotary_in_new_models(partial(rotation, kernels), ours.enabled)


def _same_arithmetic(stock: type[CustomOp]) -> Iterator[type[CustomOp]]:
    """Subclasses, other than ours, that change only how the layer is set up or fed."""
    for cls in stock.__subclasses__():
        if cls.forward_native is stock.forward_native and cls.__module__ != __name__:
            yield cls
            yield from _same_arithmetic(cls)


def _norm(
    kernels: FusedKernels,
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor | None,
    epsilon: float,
) -> Normed:
    if residual is None:
        return kernels.rms_norm(x, weight, epsilon)
    return kernels.add_rms_norm(x, residual, weight, epsilon)
