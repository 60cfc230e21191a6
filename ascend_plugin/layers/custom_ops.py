"""vLLM's norm, rotary and SwiGLU layers, on the fused operators."""

import types
from collections.abc import Iterator

import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

# Imported so that its subclasses of the norms exist when we look for them.
from vllm.model_executor.models.transformers.fusers import rms_norm  # noqa: F401

from ascend_plugin.layers import fused
from platform_plugins.kernel_choice import log_choice

Normed = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class AscendRMSNorm(RMSNorm):
    def forward_oot(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> Normed:
        why = fused.objection(x, residual)
        if self.variance_size_override is not None:
            why = "the fused operator takes the variance of every channel"
        if why:
            log_choice("RMSNorm", "plain torch", why)
            return self.forward_native(x, residual)
        weighted = self.pass_weight if residual is None else self.pass_weight_add
        weight = self.weight.data if weighted else None
        return _norm(x, residual, weight, self.variance_epsilon)


class AscendGemmaRMSNorm(GemmaRMSNorm):
    def forward_oot(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> Normed:
        if why := fused.objection(x, residual):
            log_choice("RMSNorm", "plain torch", why)
            return self.forward_native(x, residual)
        # In bfloat16, 1 + 0.003 is 1.
        weight = self.weight.data.float() + 1
        return _norm(x, residual, weight, self.variance_epsilon)


class AscendSiluAndMul(SiluAndMul):
    def forward_oot(self, x: torch.Tensor) -> torch.Tensor:
        if why := fused.objection(x):
            log_choice("SwiGLU", "plain torch", why)
            return self.forward_native(x)
        return fused.swiglu(x)


class AscendRotaryEmbedding(RotaryEmbedding):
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
        if why := fused.objection(query, key) or fused.rotary_objection(
            num_heads, table.shape[-1], getattr(self, "mscale", 1.0)
        ):
            log_choice("rotary embeddings", "plain torch", why)
            return self.forward_native(positions, query, key)
        interleaved = not self.is_neox_style
        cos, sin = fused.spread_angles(table.index_select(0, positions), interleaved)

        def rotate(x: torch.Tensor) -> torch.Tensor:
            heads = x.reshape(len(positions), -1, self.head_size)
            return fused.rotate(heads, cos, sin, interleaved).view(x.shape)

        return rotate(query), None if key is None else rotate(key)


def register_custom_ops() -> None:
    pairs = (
        (RMSNorm, AscendRMSNorm),
        (GemmaRMSNorm, AscendGemmaRMSNorm),
        (SiluAndMul, AscendSiluAndMul),
        (RotaryEmbedding, AscendRotaryEmbedding),
    )
    for stock, ours in pairs:
        # vLLM looks a replacement up by the exact class, so each subclass needs one.
        subclasses = [cls for cls in _same_arithmetic(stock) if cls is not ours]
        _replace(stock, ours)
        for cls in subclasses:
            _replace(cls, types.new_class(f"Ascend{cls.__name__}", (cls, ours)))


def _same_arithmetic(stock: type[CustomOp]) -> Iterator[type[CustomOp]]:
    """Subclasses that change only how the layer is set up or fed."""
    for cls in stock.__subclasses__():
        if cls.forward_native is stock.forward_native:
            yield cls
            yield from _same_arithmetic(cls)


def _replace(stock: type[CustomOp], ours: type[CustomOp]) -> None:
    CustomOp.register_oot(ours, name=stock.__name__)
    # Registering renames it, after which "-rms_norm" in `custom_ops` would miss it.
    ours.name = stock.name


def _norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor | None,
    epsilon: float,
) -> Normed:
    if residual is None:
        return fused.rms_norm(x, weight, epsilon)
    return fused.add_rms_norm(x, residual, weight, epsilon)
