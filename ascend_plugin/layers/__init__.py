"""Norms, rotary embeddings, SwiGLU and expert routing. Only `register_layers` and
the modules that it imports need vLLM."""

from functools import cache


@cache
def register_layers() -> None:
    """Call it in each worker, before the model is built."""
    from ascend_plugin.layers import fused
    from ascend_plugin.layers.residuals import fuse_residuals_in_new_models
    from ascend_plugin.layers.rotary import PairedRotaryEmbedding, PairedRotation
    from ascend_plugin.layers.routing import define_routing_operators
    from platform_plugins.engine.platforms.fused_layers import replace_layers

    replace_layers(
        fused, "Ascend", rotary=PairedRotaryEmbedding, rotation=PairedRotation
    )
    fuse_residuals_in_new_models()
    define_routing_operators()
