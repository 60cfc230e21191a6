"""vLLM's embeddings and output heads, on packed weights of any format."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from platform_plugins.kernels.quantized.weight import PackedWeight
from platform_plugins.quantization.formats.base import WeightFormat
from platform_plugins.quantization.layers.collector import (
    Collector,
    add_placeholders,
    naming,
)
from platform_plugins.quantization.layers.matmul import hold


class PackedEmbeddingMethod(QuantizeMethodBase):
    def __init__(self, weight_format: WeightFormat) -> None:
        self._format = weight_format
        self._rows: PackedWeight | None = None
        self._tied_to: Any = None

    def create_weights(
        self,
        layer: Any,
        *sizes: Any,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._dtype = params_dtype
        self._collector = Collector()
        config = get_current_vllm_config_or_none()
        pools = config is not None and config.model_config.runner_type == "pooling"
        self._is_unused_head = pools and isinstance(layer, ParallelLMHead)

        def load(name: str, _param: Any, tensor: torch.Tensor) -> None:
            shape = (layer.org_vocab_size, layer.embedding_dim)
            with naming(layer.prefix):
                whole = self._collector.add(None, self._format, name, tensor, shape)
            if whole is not None:
                shard = layer.shard_indices
                ours = slice(shard.org_vocab_start_index, shard.org_vocab_end_index)
                self._rows = self._collector.keep(whole.rows(ours))
                if hasattr(layer, "packed"):  # no reload is sure to call it
                    self.process_weights_after_loading(layer)

        add_placeholders(layer, [self._format], load)
        if hasattr(layer, "weight"):
            # Left by Transformers' own embedding class. Gemma's still reads its dtype.
            empty = torch.empty(0, dtype=params_dtype)
            layer.weight = torch.nn.Parameter(empty, requires_grad=False)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        # A head that is quantized while its embedding is not has tensors of its own.
        if isinstance(embed_tokens.quant_method, PackedEmbeddingMethod):
            self._tied_to = embed_tokens
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        rows, self._rows = self._rows, None
        if self._tied_to is not None or (rows is None and hasattr(layer, "packed")):
            return
        if rows is None and self._is_unused_head:
            return
        if rows is None:
            with naming(layer.prefix):
                raise self._collector.missing(None, self._format)
        padding = rows.zero_rows(layer.num_embeddings_per_partition - rows.out_features)
        with naming(layer.prefix):
            hold(layer, "packed", [rows, padding], self._dtype)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        bias: torch.Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        owner = layer if self._tied_to is None else self._tied_to
        return owner.packed(x, bias, out_dtype)

    def embedding(self, layer: Any, token_ids: torch.Tensor) -> torch.Tensor:
        (part,) = layer.packed.parts
        rows = part.gemm.lookup(token_ids.flatten())
        if part.input_order is not None:
            rows = rows.index_select(1, part.input_order.argsort())
        return rows.view(*token_ids.shape, layer.embedding_dim)


class PackedLogitsProcessor(LogitsProcessor):
    """Gives `--fp32-reduce logits` to a packed head, where vLLM would refuse it."""

    def _apply_head(
        self,
        lm_head: Any,
        hidden_states: torch.Tensor,
        embedding_bias: torch.Tensor | None,
    ) -> torch.Tensor:
        method = lm_head.quant_method
        if isinstance(method, PackedEmbeddingMethod):
            return method.apply(lm_head, hidden_states, embedding_bias, self.head_dtype)
        return super()._apply_head(lm_head, hidden_states, embedding_bias)
