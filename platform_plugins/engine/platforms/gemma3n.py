"""A patch: vLLM's text-only Gemma 3n answers without its per-layer embeddings, which
only the multimodal class looks up. Delete it when the text model does so too."""

from functools import cache
from typing import Any

import torch
from vllm.model_executor.models.gemma3n import Gemma3nSelfDecoder

from platform_plugins.mixing import Stock, patch


@cache
def add_per_layer_embeddings() -> None:
    @patch(Gemma3nSelfDecoder, "forward")
    def forward_with_embeddings(
        stock: Stock,
        self: Any,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        inputs_embeds: torch.Tensor | None = None,
        per_layer_inputs: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        if per_layer_inputs is None and input_ids is not None:
            per_layer_inputs = self.get_per_layer_input_embeddings(input_ids).unflatten(
                -1, (self.config.num_hidden_layers, -1)
            )
        return stock(
            self, input_ids, positions, inputs_embeds, per_layer_inputs, **kwargs
        )
