"""vLLM's norm, rotary and SwiGLU layers, on the fused operators."""

from ascend_plugin.layers import fused
from platform_plugins.engine.platforms import fused_layers
from platform_plugins.engine.platforms.fused_layers import Normed as Normed


class AscendRMSNorm(fused_layers.FusedRMSNorm):
    kernels = fused


class AscendGemmaRMSNorm(fused_layers.FusedGemmaRMSNorm):
    kernels = fused


class AscendSiluAndMul(fused_layers.FusedSiluAndMul):
    kernels = fused


class AscendRotaryEmbedding(fused_layers.FusedRotaryEmbedding):
    kernels = fused


def register_custom_ops() -> None:
    fused_layers.replace_layers(
        AscendRMSNorm, AscendGemmaRMSNorm, AscendSiluAndMul, AscendRotaryEmbedding
    )
