"""Has vLLM load sound checkpoints that it would not, as Transformers does."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
import transformers
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import DefaultModelLoader

from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, patch
from platform_plugins.quantization import gguf

logger = get_logger(__name__)


@cache
def patch_loading() -> None:
    patch(DefaultModelLoader, "get_all_weights")(_with_tied_embedding)

    @patch(DefaultModelLoader, "track_weights_loading")
    def _(
        stock: Stock, self: Any, model: Any, loaded: Any, *args: Any, **kw: Any
    ) -> None:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        if loaded is not None:
            filled = {id(parameters[name]) for name in parameters.keys() & loaded}
            loaded |= {name for name, p in parameters.items() if id(p) in filled}
        stock(self, model, loaded, *args, **kw)

    hosts = op_registry_oot.get(VocabParallelEmbedding.__name__, VocabParallelEmbedding)

    @patch(hosts, "__init__")
    def _(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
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
    names, heads, shapes = set(), {}, []
    for name, tensor in stock(self, model_config, model):
        names.add(name)
        if name.endswith(("lm_head.weight", "embed_out.weight")):
            heads[name] = tensor
        elif "emb" in name or "wte" in name:
            shapes.append(tensor.shape)
        yield name, tensor
    if not getattr(model_config.hf_config, "tie_word_embeddings", False):
        return
    for name, head in heads.items():
        if head.shape not in shapes:
            cls = getattr(transformers, model_config.architectures[0], None)
            pairs = getattr(cls, "_tied_weights_keys", None) or {}
            embedding = next((e for h, e in pairs.items() if name.endswith(h)), None)
            if embedding and embedding not in names:
                logger.info(
                    "The checkpoint has no %s, so its tied head serves.", embedding
                )
                yield embedding, head
