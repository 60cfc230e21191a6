"""Norms, rotary embeddings, SwiGLU and expert routing. Only `register_layers` and
the modules that it imports need vLLM."""

from functools import cache


@cache
def register_layers() -> None:
    """Call it in each worker, before the model is built."""
    from ascend_plugin.layers.custom_ops import register_custom_ops
    from ascend_plugin.layers.routing import define_routing_operators
    from ascend_plugin.layers.transformers_rotary import fuse_rotary_in_new_models

    register_custom_ops()
    fuse_rotary_in_new_models()
    define_routing_operators()
