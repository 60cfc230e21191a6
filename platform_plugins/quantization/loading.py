"""Has vLLM load sound checkpoints that it would not, as Transformers does."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
import transformers
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import DefaultModelLoader

from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, patch
from platform_plugins.quantization import gguf

logger = get_logger(__name__)

_HEADS = ("lm_head.weight", "embed_out.weight")


@cache
def patch_loading() -> None:
    patch(DefaultModelLoader, "get_all_weights")(_with_tied_embedding)

    @patch(DefaultModelLoader, "track_weights_loading")
    def count_aliases_as_loaded(
        stock: Stock, self: Any, model: Any, loaded: Any, *args: Any, **kw: Any
    ) -> None:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        if loaded is not None:
            filled = {id(parameters[name]) for name in parameters.keys() & loaded}
            loaded |= {name for name, p in parameters.items() if id(p) in filled}
        stock(self, model, loaded, *args, **kw)

    hosts = op_registry_oot.get(VocabParallelEmbedding.__name__, VocabParallelEmbedding)

    @patch(hosts, "__init__")
    def give_quant_config(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
        config = get_current_vllm_config_or_none()
        if (
            config
            and config.quant_config
            and len(args) == 2
            and not kwargs.get("quant_config")
        ):
            packed = getattr(config.quant_config, "packed_embedding", None)
            if packed and args[0] == config.model_config.get_vocab_size():
                kwargs |= {"quant_config": config.quant_config, "prefix": packed}
            elif config.quant_config.get_name() == gguf.METHOD:
                kwargs["quant_config"] = config.quant_config
        stock(self, *args, **kwargs)


def _with_tied_embedding(
    stock: Stock, self: Any, model_config: Any, model: Any
) -> Iterator[tuple[str, torch.Tensor]]:
    """safetensors keeps one name of a tied pair, and some writers keep the head's."""
    weights = stock(self, model_config, model)
    is_tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
    if not (is_tied or model_config.word_embeddings_untied_by_checkpoint):
        yield from weights
        return
    cls = getattr(transformers, next(iter(model_config.architectures), ""), None)
    pairs = getattr(cls, "_tied_weights_keys", None) or {}
    has_head = any(isinstance(m, ParallelLMHead) for m in model.modules())
    head, embedding = next(
        (pair for pair in pairs.items() if pair[0] in _HEADS), ("lm_head.weight", "")
    )
    # A packed embedding is known by its name, and a renamed one by its shape.
    stem = embedding.removesuffix("weight").rstrip(".").rpartition(".")[2]
    heads, shapes, is_named = {}, [], False
    for name, tensor in weights:
        is_named |= stem in name
        if name.endswith(head):
            heads[name] = tensor
        elif "emb" in name:
            shapes.append(tensor.shape)
        if has_head or name not in heads:
            yield name, tensor
    for name, tensor in heads.items():
        if not is_named and tensor.shape not in shapes:
            logger.info("The checkpoint has no %s, so its head serves.", embedding)
            yield embedding, tensor
        elif not has_head:
            yield name, tensor
