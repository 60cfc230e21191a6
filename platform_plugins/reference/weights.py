"""Gives an empty model weights that are read from its checkpoint as they are used."""

from __future__ import annotations

from collections import defaultdict
from copy import deepcopy
from functools import partial
from typing import Any

import psutil
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from platform_plugins.reference import Unavailable
from platform_plugins.reference.checkpoint import EVERYTHING, Checkpoint

# Reading a quantized matrix takes this many times its size in float32.
_WORKING_COPIES = 4


class Weights:
    """Transformers' own table says which of the checkpoint's tensors make up each."""

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self._model, self._checkpoint = model, checkpoint
        self._shapes = {name: t.shape for name, t in model.state_dict().items()}
        self._direct: dict[str, str] = {}
        self._converted: dict[str, tuple[str, Any]] = {}
        """The name of the converter's first result, and the converter."""
        self._sources: dict[str, dict[str, list[str]]] = defaultdict(dict)
        """By that name, and by the converter's pattern."""
        self._held: dict[str, torch.Tensor] = {}
        self._find_sources()
        for name, shape in self._shapes.items():
            module, _, leaf = name.rpartition(".")
            owner = model.get_submodule(module)
            if leaf in owner._parameters:
                owner._parameters[leaf] = LazyWeight(self, name, shape)
            elif name in self._direct:
                owner._buffers[leaf] = checkpoint.read(self._direct[name])

    def release(self) -> None:
        self._held.clear()

    def whole(self, name: str) -> torch.Tensor:
        """It is held until `release`."""
        if name not in self._held:
            needed = _WORKING_COPIES * 4 * self._shapes[name].numel()
            if needed > psutil.virtual_memory().available:
                raise Unavailable(f"{name} would need {needed / 2**30:.0f} GiB")
            self._held[name] = self._fitted(self._read(name), self._shapes[name], name)
        return self._held[name]

    def rows(self, name: str, rows: slice) -> torch.Tensor:
        if name in self._direct:
            return self._checkpoint.read(self._direct[name], rows)
        return self.whole(name)[rows]

    def expert(self, name: str, index: int) -> torch.Tensor:
        if name in self._direct:
            return self.rows(name, slice(index, index + 1))[0]
        if name not in self._converted:
            return self._expert_from_projections(name, index)
        first, converter = self._converted[name]
        sources, steps = self._sources[first], converter.operations
        if isinstance(steps[0], loading.MergeModulelist):
            own = {pattern: [keys[index]] for pattern, keys in sources.items()}
            return self._convert(name, own)[0]
        if len(steps) == 1 and isinstance(steps[0], loading.Transpose):
            ((key,),) = sources.values()
            stored = self._checkpoint.read(key, slice(index, index + 1))[0]
            is_turned = (
                stored.shape != self._shapes[name][1:] or not steps[0].check_dims
            )
            return stored.T if is_turned else stored
        return self.whole(name)[index]

    def _find_sources(self) -> None:
        model = self._model
        table = get_model_conversion_mapping(model)
        renamings = [x for x in table if isinstance(x, loading.WeightRenaming)]
        converters = [x for x in table if isinstance(x, loading.WeightConverter)]
        rename = partial(
            loading.rename_source_key,
            base_model_prefix=model.base_model_prefix,
            meta_state_dict=self._shapes,
        )
        for key in sorted(self._checkpoint.names, key=loading.dot_natural_key):
            name, pattern = rename(key, renamings, converters)
            if name not in self._shapes and key in self._shapes:
                name, pattern = key, None
            if pattern is None:
                self._direct[name] = key
                continue
            converter = next(c for c in converters if pattern in c.source_patterns)
            self._sources[name].setdefault(pattern, []).append(key)
            for target in converter.target_patterns:
                result = name.replace(converter.target_patterns[0], target)
                self._converted[result] = name, converter
        # Where a checkpoint has both, vLLM reads the embedding.
        for head, embedding in model.all_tied_weights_keys.items():
            if stored := self._direct.get(embedding) or self._direct.get(head):
                self._direct[head] = self._direct[embedding] = stored

    def _read(self, name: str) -> torch.Tensor:
        if name in self._direct:
            return self._checkpoint.read(self._direct[name], EVERYTHING)
        if name in self._converted:
            return self._convert(name, self._sources[self._converted[name][0]])
        return torch.stack(
            [
                self._expert_from_projections(name, i)
                for i in range(self._shapes[name][0])
            ]
        )

    def _fitted(self, weight: torch.Tensor, shape: torch.Size, name: str) -> Any:
        """Quantizers turn GPT-2's matrices, which are otherwise [in, out]."""
        owner = self._model.get_submodule(name.rpartition(".")[0])
        is_quantized = self._checkpoint.is_quantized(self._direct.get(name, name))
        if type(owner).__name__ == "Conv1D" and is_quantized:
            weight = weight.T
        if weight.numel() != shape.numel():
            raise Unavailable(f"{name} has the shape {list(weight.shape)}")
        return weight.reshape(shape)

    def _convert(self, name: str, sources: dict[str, list[str]]) -> torch.Tensor:
        first, converter = self._converted[name]
        converter = deepcopy(converter)
        for pattern, keys in sources.items():
            for key in keys:
                converter.add_tensor(first, key, pattern, self._checkpoint.read(key))
        result = converter.convert(first, self._model, self._model.config)[name]
        return result[0] if isinstance(result, list) else result

    def _expert_from_projections(self, name: str, index: int) -> torch.Tensor:
        """Quantizers split experts that Transformers knows only as one tensor."""
        parent, _, leaf = name.rpartition(".")
        parts = leaf.removesuffix("_proj").split("_")
        keys = [
            self._direct.get(f"{parent}.{index}.{p}_proj.weight", "") for p in parts
        ]
        if not all(keys):
            raise Unavailable(f"it finds nothing for {name} in the checkpoint")
        experts = self._model.get_submodule(parent)
        axis = 0 if getattr(experts, "is_concatenated", True) else 1
        matrices = [self._checkpoint.read(key) for key in keys]
        weight = torch.stack(matrices, dim=axis).flatten(0, 1)
        return weight.T if getattr(experts, "is_transposed", False) else weight


class LazyWeight(torch.Tensor):
    """It has a shape and no values. An embedding reads only the rows that it looks up,
    and a stack of experts only the one that is indexed."""

    weights: Weights
    key: str

    @staticmethod
    def __new__(cls: Any, weights: Weights, key: str, shape: torch.Size) -> Any:
        self = cls._make_wrapper_subclass(cls, shape, dtype=torch.float32, device="cpu")
        self.weights, self.key = weights, key
        return self

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.embedding:
            ids, table = args[:2]
            distinct, places = ids.unique(return_inverse=True)
            rows = [table.rows(slice(i, i + 1)) for i in distinct.tolist()]
            return torch.cat(rows)[places]
        if function is torch.Tensor.__getitem__ and args[0].ndim == 3:
            stack, index = args
            if isinstance(index, int) or (torch.is_tensor(index) and not index.ndim):
                return stack.weights.expert(stack.key, int(index))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(
            cls, lambda lazy: lazy.weights.whole(lazy.key), (args, kwargs or {})
        )
        return operator(*args, **kwargs)

    def rows(self, rows: slice) -> torch.Tensor:
        return self.weights.rows(self.key, rows)
