"""The metadata that llama.cpp acts on, and that no architecture's reader has read."""

import re
from typing import Any

from platform_plugins.log import get_logger
from platform_plugins.quantization.gguf.metadata import Metadata

logger = get_logger(__name__)

# Each with the values at which it does nothing, and what it would do otherwise.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "prism.hadamard.version": ((), "rotate the activations"),
    "{arch}.rope.section_order": (("tyxz",), "order an image's positions so"),
    "{arch}.expert_group_count": ((0, 1), "route this architecture by groups"),
    "{arch}.embedding_length_out": ((0,), "project this architecture's output"),
    "{arch}.classifier_free_guidance": ((False,), "guide its sampling"),
    "{arch}.realtime_delay_tokens": ((0,), "condition it on a delay"),
    "{arch}.decision.block_count": ((0,), "run a decision head"),
    "tokenizer.ggml.metaspace.prepend_scheme": (("never",), "prepend a space so"),
}
# The tensors' shapes say the same, or they matter only beside a key that is unset.
_HARMLESS = re.compile(
    r"""vocab_size | (expert_(shared_)?)?feed_forward_length | attention\.value_length.*
    | expert_(group_)?used_count | expert_count | n_deepstack_layers
    | full_attention_interval
    | attention\.layer_norm_epsilon | attention\.sliding_window(_pattern)?
    | rope\.(dimension_sections | freq_base_swa | scaling\..*) | classifier\..*""",
    re.VERBOSE,
)


def check_unread(metadata: Metadata) -> None:
    """Call it once the config has been read."""
    unread = set(metadata.values) - metadata.keys_read
    for key, (idle, action) in _REFUSED.items():
        is_unread = key.format(arch=metadata.architecture) in unread
        if is_unread and metadata.get(key) not in idle:
            raise metadata.refusal(key, f"absent, since vLLM cannot {action}")
    prefix = f"{metadata.architecture}."
    unknown = [
        key
        for key in sorted(unread - metadata.keys_read)
        if key.startswith(prefix) and not _HARMLESS.fullmatch(key.removeprefix(prefix))
    ]
    if unknown := [key for key in unknown if metadata.values[key]]:
        logger.warning(
            "The GGUF file has %s, which vllm-platform-plugins does not read for this "
            "architecture. If that changes the arithmetic, the answers may be wrong.",
            ", ".join(unknown),
        )
