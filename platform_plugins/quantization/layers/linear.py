"""vLLM's linear layers, on packed weights of any format."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase

from platform_plugins.kernels.quantized.weight import PackedWeight
from platform_plugins.quantization.formats.base import WeightFormat
from platform_plugins.quantization.layers.collector import (
    Collector,
    add_placeholders,
    naming,
    split_input,
)
from platform_plugins.quantization.layers.matmul import hold


class PackedLinearMethod(LinearMethodBase):
    """A fused layer has shards, such as Q, K and V, which may each have a format."""

    def __init__(self, formats: WeightFormat | Sequence[WeightFormat]) -> None:
        self._formats = (
            [formats] if isinstance(formats, WeightFormat) else list(formats)
        )

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._dtype = params_dtype
        self._input_size = input_size
        self._input_is_split = input_size_per_partition != input_size
        self._local_sizes = output_partition_sizes
        self._ranks = output_size // sum(output_partition_sizes)
        self._shard_ids = list(
            getattr(layer, "shard_ids", range(len(self._local_sizes)))
        )
        if len(self._formats) != len(self._shard_ids):
            (shared,) = set(self._formats)
            self._formats = [shared] * len(self._shard_ids)
        self._collector = Collector()
        self._shards: dict[int, PackedWeight] = {}

        def load(
            name: str, _param: Any, tensor: torch.Tensor, shard_id: Any = None
        ) -> None:
            self._load(layer, name, tensor, shard_id)

        add_placeholders(layer, self._formats, load)

    def _load(self, layer: Any, name: str, tensor: torch.Tensor, shard_id: Any) -> None:
        # A checkpoint can hold several shards, or all of them, as one module.
        ids = shard_id if isinstance(shard_id, tuple) else (shard_id,)
        shards = [
            self._shard_ids.index(i)
            for i in (self._shard_ids if shard_id is None else ids)
        ]
        # With fewer KV heads than ranks, neighbouring ranks hold the same head.
        copies = [
            layer.num_kv_head_replicas if self._shard_ids[shard] in ("k", "v") else 1
            for shard in shards
        ]
        sizes = [
            self._local_sizes[shard] * self._ranks // count
            for shard, count in zip(shards, copies, strict=True)
        ]
        with naming(self._describe(layer, shards[0])):
            shape = (sum(sizes), self._input_size)
            weight_format = self._formats[shards[0]]
            whole = self._collector.add(shards[0], weight_format, name, tensor, shape)
            if whole is None:
                return
            if self._input_is_split:
                whole = split_input(whole, layer.tp_rank, layer.tp_size)
        rank, offset = layer.tp_rank % self._ranks, 0
        for shard, count, size in zip(shards, copies, sizes, strict=True):
            start = offset + rank // count * self._local_sizes[shard]
            rows = whole.rows(slice(start, start + self._local_sizes[shard]))
            self._shards[shard] = self._collector.keep(rows)
            offset += size
        if hasattr(layer, "packed") and len(self._shards) == len(self._formats):
            self.process_weights_after_loading(layer)  # no reload is sure to call it

    @property
    def is_half_loaded(self) -> bool:
        return bool(self._shards) or self._collector.is_waiting

    def _describe(self, layer: Any, shard: int) -> str:
        fused = len(self._shard_ids) > 1
        return layer.prefix + (f" (shard {self._shard_ids[shard]})" if fused else "")

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "packed") and not self._shards:
            return
        for shard, weight_format in enumerate(self._formats):
            if shard not in self._shards:
                with naming(self._describe(layer, shard)):
                    raise self._collector.missing(shard, weight_format)
        weights = [self._shards.pop(shard) for shard in range(len(self._formats))]
        if padding := sum(self._local_sizes[len(weights) :]):
            weights.append(weights[-1].zero_rows(padding))
        with naming(layer.prefix):
            hold(layer, "packed", weights, self._dtype)

    def apply(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self._input_is_split and layer.packed.reorders_input:
            # Act-order draws each group's columns from the inputs of every rank.
            x = tensor_model_parallel_all_gather(x, dim=-1)
        return layer.packed.forward(x, bias)
