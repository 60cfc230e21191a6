"""Gated-delta-net models on a platform with no Triton."""

from functools import cache
from pkgutil import resolve_name
from typing import Any


def has_gated_delta_layers(model_config: Any) -> bool:
    """Qwen3.5 and Qwen3-Next, whose only layers with a state are of that kind."""
    kind = model_config.hf_text_config.model_type
    return model_config.is_hybrid and kind.startswith(("qwen3_5", "qwen3_next"))


@cache
def register_gated_delta_layers(class_name: str) -> None:
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
        QwenGatedDeltaNetAttention,
    )
    from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

    QwenGatedDeltaNetAttention.register_oot(resolve_name(class_name))
    # Patches: these launch Triton kernels that copy states between blocks and undo
    # drafts. Our layer reads one block and writes the next, and we refuse speculation.
    MambaHybridModelState.preprocess_state = lambda *args, **kwargs: None
    MambaHybridModelState.postprocess_state = lambda *args, **kwargs: None
