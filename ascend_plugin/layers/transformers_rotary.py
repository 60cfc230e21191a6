"""The Transformers backend's rotary embeddings, on the fused operator."""

from functools import partial

from ascend_plugin.layers import fused
from platform_plugins.engine.platforms import transformers_rotary as shared


class FusedRotation(shared.FusedRotation):
    kernels = fused


fuse_rotary = partial(shared.fuse_rotary, fused=FusedRotation)
fuse_rotary_in_new_models = partial(shared.fuse_rotary_in_new_models, FusedRotation)
