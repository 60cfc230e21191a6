"""Finds tensors whose sizes are not the config's. vLLM cuts a larger one to fit."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, Protocol

import torch
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from platform_plugins.quantization.formats.base import WrongShape

_MATRIX = re.compile(r"(w13_|w2_)?(weight|qweight|weight_packed)|bias")
_SIZE_FIELD = re.compile(
    r"size$|dim$|experts$|embeddings$|^n_(embd|inner|positions)$|^d_"
)
# Other classes, and loaders that a model sets itself, lay their shards out otherwise.
_PLAIN_LOADERS = {
    getattr(cls, name, None)
    for name in ("weight_loader", "weight_loader_v2")
    for cls in (
        *(
            linear.ReplicatedLinear,
            linear.ColumnParallelLinear,
            linear.RowParallelLinear,
        ),
        *(linear.MergedColumnParallelLinear, linear.QKVParallelLinear),
        *(VocabParallelEmbedding, RoutedExperts),
    )
} - {None}
_PER_ELEMENT = (1, 2, 4, 8, 16)


class Report(Protocol):
    def report_size(self, tensor: torch.Tensor, why: str) -> None:
        """Of a tensor that does not fit its layer."""

    def note_narrowed(self, tensor: torch.Tensor) -> None:
        """Of floats that are copied into a quantized weight."""


@contextmanager
def checking_sizes(
    model: torch.nn.Module, config: Any, report: Report
) -> Iterator[None]:
    with ExitStack() as stack:
        seen = set()
        for layer in model.modules():
            for leaf, parameter in layer.named_parameters(recurse=False):
                loader = getattr(parameter, "weight_loader", None)
                is_plain = getattr(loader, "__func__", None) in _PLAIN_LOADERS
                is_ours = isinstance(loader, partial) and not parameter.numel()
                if id(parameter) in seen or parameter.is_meta:
                    continue
                if is_ours or (is_plain and _MATRIX.fullmatch(leaf)):
                    seen.add(id(parameter))
                    checked = _checked(loader, layer, leaf, config, report)
                    parameter.weight_loader = checked  # type: ignore[attr-defined]
                    stack.callback(setattr, parameter, "weight_loader", loader)
        yield


def _checked(loader: Any, layer: Any, leaf: str, config: Any, report: Report) -> Any:
    @wraps(loader)
    def load(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        shard = args[0] if args else kwargs.get("loaded_shard_id")
        if param.element_size() == 1 < loaded_weight.element_size():
            report.note_narrowed(loaded_weight)
        if param.numel() and (
            sizes := _misfit(layer, leaf, param, loaded_weight, shard)
        ):
            report.report_size(loaded_weight, describe(config, *sizes))
        try:
            return loader(param, loaded_weight, *args, **kwargs)
        except WrongShape as error:  # from a layer on our kernels, which checks itself
            fields = [f for size in error.features for f in _fields(config, size)]
            raise WrongShape(
                f"{error} See {', '.join(fields) or 'its sizes'} there."
            ) from error

    return load


def describe(config: Any, found: Any, wanted: Any) -> str:
    differing = [size for size in wanted if size not in found] or wanted
    fields = [field for size in differing for field in _fields(config, size)]
    source = f"{' or '.join(dict.fromkeys(fields))} in " if fields else ""
    return (
        f"has the size {list(found)}, but {source}config.json makes it {list(wanted)}"
    )


def beyond_the_count(name: str, kind: str, field: str, count: int) -> str | None:
    """`kind` is a pattern for what comes before an index in the tensor's name."""
    if (found := re.search(rf"{kind}\.(\d+)\.", name)) and int(found[1]) >= count:
        least = int(found[1]) + 1
        return (
            f"{name} needs {field} to be {least} or more, but config.json has {count}"
        )
    return None


def _fields(config: Any, size: int) -> list[str]:
    numbers = {k: v for k, v in config.to_dict().items() if type(v) is int}
    found = [
        f"{k}={v}" for k, v in numbers.items() if v == size and _SIZE_FIELD.search(k)
    ]
    if not found:
        found = [
            f"2 x {k}={v}"
            for k, v in numbers.items()
            if 2 * v == size and "intermediate" in k
        ]
    heads = {k: v for k, v in numbers.items() if k.endswith(("heads", "n_head")) and v}
    width = numbers.get("head_dim") or config.hidden_size // max(
        heads.values(), default=1
    )
    return found + [
        f"{k}={v} x head_dim={width}" for k, v in heads.items() if v * width == size
    ]


def _misfit(
    layer: Any, leaf: str, param: Any, tensor: torch.Tensor, shard: Any
) -> tuple[list[int], list[int]] | None:
    """The tensor's size and the right one, counted in weights, if they differ."""
    if isinstance(layer, RoutedExperts):
        return _expert_misfit(layer.moe_config, leaf, param, tensor)
    if tensor.ndim != param.ndim or getattr(param, "is_sharded_weight", False):
        return None
    if isinstance(layer, VocabParallelEmbedding):
        whole = [layer.org_vocab_size, layer.embedding_dim]
        local = [layer.num_embeddings_per_partition, layer.embedding_dim]
    else:
        inputs = getattr(layer, "input_size_per_partition", layer.input_size)
        whole = [_rows(layer, shard), layer.input_size]
        local = [sum(layer.output_partition_sizes), inputs]
    found = []
    for name, size in zip(
        ("output_dim", "input_dim")[: param.ndim], local, strict=False
    ):
        if (dim := getattr(param, name, None)) is None:
            return None
        if (per_element := size / param.shape[dim]) not in _PER_ELEMENT:
            return None  # its kernel pads it
        found.append(int(tensor.shape[dim] * per_element))
    return None if found == whole[: len(found)] else (found, whole[: len(found)])


def _rows(layer: Any, shard: Any) -> int:
    sizes = getattr(layer, "output_sizes", None) or [layer.output_size]
    if isinstance(layer, linear.QKVParallelLinear):
        heads = (
            layer.total_num_heads,
            layer.total_num_kv_heads,
            layer.total_num_kv_heads,
        )
        widths = (layer.head_size, layer.head_size, layer.v_head_size)
        sizes = [count * width for count, width in zip(heads, widths, strict=True)]
        if shard:
            shard = "qkv".index(shard)
    if shard is None:
        return sum(sizes)
    if isinstance(shard, int):
        return sizes[shard]
    return sum(sizes[i] for i in shard)


def _expert_misfit(
    moe: Any, leaf: str, param: Any, tensor: torch.Tensor
) -> tuple[list[int], list[int]] | None:
    inner, hidden = (
        moe.intermediate_size_per_partition_unpadded,
        moe.hidden_dim_unpadded,
    )
    is_fused = leaf.startswith("w13_") and moe.is_act_and_mul
    per_element = inner * hidden * (1 + is_fused) / param[0].numel()
    # Some of vLLM's methods repack a tensor into another type as they load it.
    is_alike = tensor.dtype == param.dtype or tensor.is_floating_point()
    if tensor.ndim != 2 or per_element not in _PER_ELEMENT or not is_alike:
        return None
    found, inner = int(tensor.numel() * per_element) // hidden, inner * moe.tp_size
    return None if found == inner else ([found, hidden], [inner, hidden])
