"""Fused rotary embeddings for models that run on vLLM's Transformers backend.

That backend swaps in vLLM's norms and activations, but leaves the rotation to a
function in each modeling file, so there is no layer to register. Delete this patch
when it swaps the rotation too.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.models.transformers.base import Base

from platform_plugins.kernel_choice import log_choice
from platform_plugins.kernels.fused_layers import FusedKernels, Pair
from platform_plugins.mixing import Stock, patch

_FUNCTION = "apply_rotary_pos_emb"
_PARAMETERS = ["q", "k", "cos", "sin", "unsqueeze_dim"]
_JOB = "rotary embeddings"


class FusedRotation:
    """Stands in for one modeling file's `apply_rotary_pos_emb`."""

    def __init__(self, kernels: FusedKernels, stock: Callable[..., Pair]) -> None:
        self.kernels, self.stock = kernels, stock
        self.__wrapped__ = stock  # for the layer-by-layer reference
        self.amplitude = 1.0
        """The largest of any model from that file: a draft may share it."""

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        cos: torch.Tensor,
        sin: torch.Tensor,
        unsqueeze_dim: int = 1,
    ) -> Pair:
        # vLLM traces a layer, with stand-ins for tensors, to see what it can fuse.
        if not isinstance(q, torch.Tensor) or q.is_meta:
            return self.stock(q, k, cos, sin, unsqueeze_dim)
        why = self.kernels.objection(q, k, cos, sin)
        if unsqueeze_dim != 1 or any(
            x.ndim != 4 or len(x) != 1 or cos.shape != (1, *x.shape[2:]) for x in (q, k)
        ):
            why = "the model does not rotate whole heads of a single batch"
        if why := why or self.kernels.rotary_objection(
            q.shape[1], q.shape[3], self.amplitude
        ):
            log_choice(_JOB, "plain torch", why)
            return self.stock(q, k, cos, sin, unsqueeze_dim)
        return self.rotate(q, k, cos, sin)

    def adopt(self, layer: Any) -> None:
        """Meets each layer that makes angles for it."""

    def rotate(
        self, q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> Pair:
        """q, k: [1, num_heads, num_tokens, head_size]. The angles have no heads."""
        cos, sin = cos[0], sin[0]
        q, k = (self.kernels.rotate(x[0].transpose(0, 1), cos, sin) for x in (q, k))
        return q.transpose(0, 1)[None], k.transpose(0, 1)[None]


def fuse_rotary_in_new_models(
    fused: Callable[[Stock], FusedRotation], enabled: Callable[[], bool]
) -> None:
    @patch(Base, "recursive_replace")
    def also_fuse_rotary(
        stock: Stock, self: Base, root: torch.nn.Module, *a: Any, **kw: Any
    ) -> None:
        stock(self, root, *a, **kw)
        if enabled():
            fuse_rotary(root, fused)


def fuse_rotary(
    model: torch.nn.Module, fused: Callable[[Stock], FusedRotation]
) -> None:
    for layer in model.modules():
        # Transformers' rotary layers have one of these for each kind of attention.
        amplitudes = [
            value
            for name, value in vars(layer).items()
            if name.endswith("attention_scaling")
        ]
        if not amplitudes:
            continue
        file = sys.modules[type(layer).__module__]
        rotation: Any = getattr(file, _FUNCTION, None)
        if not isinstance(rotation, FusedRotation):
            if not _rotates_halves(rotation):
                why = f"{type(layer).__name__} does not rotate as Llama does"
                log_choice(_JOB, "plain torch", why)
                continue
            rotation = fused(rotation)
            setattr(file, _FUNCTION, rotation)
        rotation.amplitude = max(rotation.amplitude, *amplitudes)
        rotation.adopt(layer)


def _rotates_halves(function: Any) -> bool:
    """Tries it, since models give the same name to other rotations."""
    if not callable(function):
        return False
    # Where the `kernels` package is installed, it wraps the function in a module.
    parameters = inspect.signature(getattr(function, "forward", function)).parameters
    if list(parameters) != _PARAMETERS or parameters["unsqueeze_dim"].default != 1:
        return False
    random = torch.Generator().manual_seed(0)
    draw = functools.partial(
        torch.randn, generator=random, dtype=torch.float32, device="cpu"
    )
    x, cos, sin = draw(1, 2, 3, 8), draw(1, 3, 8), draw(1, 3, 8)
    expected = x * cos + torch.cat((-x[..., 4:], x[..., :4]), dim=-1) * sin
    try:
        outputs = function(x, x, cos, sin)
    except RuntimeError:  # it takes angles of another shape; the caller logs that
        return False
    return all(
        y.shape == x.shape and torch.allclose(y, expected, atol=1e-5) for y in outputs
    )
