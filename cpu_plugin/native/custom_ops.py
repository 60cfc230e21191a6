"""vLLM's norm, rotary and SwiGLU layers, on layers.c."""

from functools import cache

from vllm.config import get_cached_compilation_config

from cpu_plugin.native import fused, library
from platform_plugins.engine import fused_layers, transformers_rotary
from platform_plugins.kernel_choice import log_choice


class OnUnlessNamed:
    """The platform turns `custom_ops` off, since vLLM's own need its CPU build."""

    name: str

    @classmethod
    def enabled(cls) -> bool:
        return f"-{cls.name}" not in get_cached_compilation_config().custom_ops


class NativeRMSNorm(OnUnlessNamed, fused_layers.FusedRMSNorm):
    kernels = fused


class NativeGemmaRMSNorm(OnUnlessNamed, fused_layers.FusedGemmaRMSNorm):
    kernels = fused


class NativeSiluAndMul(OnUnlessNamed, fused_layers.FusedSiluAndMul):
    kernels = fused


class NativeRotaryEmbedding(OnUnlessNamed, fused_layers.FusedRotaryEmbedding):
    kernels = fused


class NativeRotation(transformers_rotary.FusedRotation):
    layer = NativeRotaryEmbedding
    kernels = fused


@cache
def register_layers() -> None:
    """Call it in each worker, before the model is built."""
    job = "norms, SwiGLU and rotary embeddings"
    if why := library.why_unavailable():
        log_choice(job, "plain torch", f"native {why}")
        return
    log_choice(job, "native", "the first choice")
    fused_layers.replace_layers(
        NativeRMSNorm, NativeGemmaRMSNorm, NativeSiluAndMul, NativeRotaryEmbedding
    )
    transformers_rotary.fuse_rotary_in_new_models(NativeRotation)
