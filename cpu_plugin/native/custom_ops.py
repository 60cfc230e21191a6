"""vLLM's norm, rotary and SwiGLU layers, on layers.c."""

from functools import cache

import torch
from vllm.config import get_cached_compilation_config

from cpu_plugin.native import fused, library
from platform_plugins.engine.platforms import fused_layers, transformers_rotary
from platform_plugins.kernel_choice import log_choice
from platform_plugins.kernels.fused_layers import Pair


class OnUnlessNamed:
    """The platform turns `custom_ops` off, since vLLM's own need its CPU build."""

    name: str

    @classmethod
    def enabled(cls) -> bool:
        return f"-{cls.name}" not in get_cached_compilation_config().custom_ops


class NativeRotation(transformers_rotary.FusedRotation):
    def rotate(
        self, q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> Pair:
        # The base's ten views would take longer than the rotation.
        return fused.rotate_heads_first(q, cos, sin), fused.rotate_heads_first(
            k, cos, sin
        )


@cache
def register_layers() -> None:
    """Call it in each worker, before the model is built."""
    job = "norms, SwiGLU and rotary embeddings"
    if why := library.why_unavailable():
        log_choice(job, "plain torch", f"native {why}")
        return
    log_choice(job, "native", "the first choice")
    fused_layers.replace_layers(fused, "Native", OnUnlessNamed, rotation=NativeRotation)
