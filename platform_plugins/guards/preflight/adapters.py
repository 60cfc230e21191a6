"""Preflight for a LoRA adapter, as a worker loads it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.request import LoRARequest

from platform_plugins.guards.shared.advice import name_of
from platform_plugins.guards.shared.ranks import gather
from platform_plugins.log import get_logger
from platform_plugins.mixing import replaced
from platform_plugins.quantization.errors import CheckpointError

if TYPE_CHECKING:
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.worker_manager import WorkerLoRAManager

logger = get_logger(__name__)


@contextmanager
def checking_adapters(loader: WorkerLoRAManager, enforcing: bool) -> Iterator[None]:
    stock = loader._load_adapter

    def load(request: LoRARequest) -> LoRAModel:
        matches, fault = False, None
        try:
            adapter = stock(request)
            matches, fault = _matches(adapter, loader._adapter_manager), _fault(adapter)
        finally:  # or the other ranks would wait for ever
            ranks = list(chain(*gather((matches, fault))))
        fault = next((fault for _, fault in ranks if fault), None)
        if not any(matches for matches, _ in ranks):
            fault = "none of its tensors matches a module of this model"
        if fault and enforcing:
            raise CheckpointError(
                f"Preflight refuses the adapter {request.lora_name!r}: {fault}."
            )
        if fault:
            logger.warning("Preflight would refuse %r: %s.", request.lora_name, fault)
        return adapter

    with replaced(loader, "_load_adapter", load):
        yield


def _matches(adapter: LoRAModel, manager: LoRAModelManager) -> bool:
    names = chain(manager.modules, *manager.packed_modules.values())
    found = (manager._get_lora_layer_weights(adapter, name) for name in names)
    return bool(adapter.modules_to_save) or any(found)


def _fault(adapter: LoRAModel) -> str | None:
    for name, weights in chain(adapter.loras.items(), adapter.modules_to_save.items()):
        scaling = getattr(weights, "scaling", 1)
        for part, tensor in vars(weights).items():
            if torch.is_tensor(tensor):
                scaled = tensor * scaling if part == "lora_b" else tensor
                if not scaled.isfinite().all():
                    return f"{name}.{part} is not finite in {name_of(tensor.dtype)}"
    return None
