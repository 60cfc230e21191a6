"""Gives each sum of the residual stream to the norm that follows it.

vLLM's own models do that, and its Transformers backend does not. Delete this patch
when it does. Only blocks with Llama's very code are changed.
"""

import ast
import inspect
import textwrap
from functools import cache
from itertools import zip_longest
from typing import Any

import torch
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models.transformers.base import Base

from platform_plugins.mixing import Stock, patch


class FusedBlock:
    """Stands in for a block's `forward`."""

    def __init__(self, block: Any, following: "FusedBlock | None") -> None:
        self._block, self._following = block, following
        self._normed: tuple[torch.Tensor, torch.Tensor] | None = None
        """Its next input, and the norm of it, from the block before."""

    def __call__(
        self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        block, given, self._normed = self._block, self._normed, None
        if args:
            return type(block).forward(block, hidden_states, *args, **kwargs)
        is_given = given is not None and given[0] is hidden_states
        normed = (
            given[1] if given and is_given else block.input_layernorm(hidden_states)
        )
        attended, _ = block.self_attn(hidden_states=normed, **kwargs)
        normed, stream = block.post_attention_layernorm(attended, hidden_states)
        added = block.mlp(normed)
        if (following := self._following) is None:
            return stream + added
        normed, stream = following._block.input_layernorm(added, stream)
        following._normed = stream, normed
        return stream


def fuse_residuals_in_new_models() -> None:
    @patch(Base, "recursive_replace")
    def also_fuse_residuals(
        stock: Stock, self: Base, root: torch.nn.Module, *a: Any, **kw: Any
    ) -> None:
        stock(self, root, *a, **kw)
        fuse_residuals(root)


def fuse_residuals(model: torch.nn.Module) -> None:
    for parent in model.modules():
        blocks = getattr(parent, "layers", None)
        if not isinstance(blocks, torch.nn.ModuleList):
            continue
        if not _only_chains_its_blocks(parent):
            continue
        following = None
        for block in reversed(blocks):
            following = FusedBlock(block, following) if _is_llamas(block) else None
            if following:
                block.forward = following


def _is_llamas(block: Any) -> bool:
    # vLLM's offloaders replace it, and keep the next block's weights elsewhere.
    if "forward" in vars(block) or not _has_llamas_code(block.__class__):
        return False
    norms = block.input_layernorm, block.post_attention_layernorm
    return all(isinstance(norm, RMSNorm) for norm in norms)


@cache
def _has_llamas_code(cls: type) -> bool:
    pairs = zip_longest(_statements(cls), _statements(LlamaDecoderLayer))
    return all(a and b and ast.dump(a) == ast.dump(b) for a, b in pairs)


def _only_chains_its_blocks(parent: torch.nn.Module) -> bool:
    """Or it might change the stream in place, after its norm has been taken."""
    loops = [
        loop
        for loop in _statements(type(parent))
        if isinstance(loop, ast.For) and "self.layers" in ast.unparse(loop.iter)
    ]
    return [len(loop.body) for loop in loops] == [1]


def _statements(cls: Any) -> list[Any]:
    try:
        source = inspect.getsource(cls.forward)
    except (OSError, TypeError):  # it has none, so it stays as it is
        return []
    (function,) = ast.parse(textwrap.dedent(source)).body
    return list(getattr(function, "body", ()))
