"""Preflight for a LoRA adapter, as a worker loads it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.request import LoRARequest

from platform_plugins.guards.preflight.holes import HoleFinder
from platform_plugins.guards.shared.advice import name_of
from platform_plugins.guards.shared.ranks import gather
from platform_plugins.log import get_logger
from platform_plugins.mixing import replaced
from platform_plugins.options import options_of
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.files import AGAIN

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.worker_manager import WorkerLoRAManager

logger = get_logger(__name__)


@dataclass
class _Findings:
    """One rank's. It may hold only some of the layers, or of the experts."""

    applied: set[str] = field(default_factory=set)
    wanted: set[str] = field(default_factory=set)
    """The adapter's modules that change an answer."""
    fault: str | None = None


@contextmanager
def checking_adapters(loader: WorkerLoRAManager, config: VllmConfig) -> Iterator[None]:
    stock = loader._load_adapter

    def load(request: LoRARequest) -> LoRAModel:
        ours, manager = _Findings(), loader._adapter_manager
        try:
            adapter = stock(request)
            ours = _Findings(
                _applied(adapter, manager), _wanted(adapter), _bad_values(adapter)
            )
        finally:  # or the other ranks would wait for ever
            ranks = list(chain(*gather(ours)))
        fault = next((rank.fault for rank in ranks if rank.fault), None)
        fault = _unapplied(ranks, manager, config, request.lora_name) or fault
        if fault and options_of(config).enforcing:
            raise CheckpointError(
                f"Preflight refuses the adapter {request.lora_name!r}: {fault}."
            )
        if fault:
            logger.warning("Preflight would refuse %r: %s.", request.lora_name, fault)
        return adapter

    with replaced(loader, "_load_adapter", load):
        yield


def _applied(adapter: LoRAModel, manager: LoRAModelManager) -> set[str]:
    # PEFT keeps stacked experts' first projection under base_layer.
    stacked = (f"{n}.base_layer" for n in manager.modules if n.endswith("experts"))
    names = chain(manager.modules, *manager.packed_modules.values(), stacked)
    found = {id(manager._get_lora_layer_weights(adapter, name)) for name in names}
    applied = {name for name, weights in adapter.loras.items() if id(weights) in found}
    return applied | set(adapter.modules_to_save)


def _wanted(adapter: LoRAModel) -> set[str]:
    """A module that training never reached is still zero on one side."""
    return {
        name
        for name, weights in adapter.loras.items()
        if all(x is None or x.any() for x in (weights.lora_a, weights.lora_b))
    }


def _unapplied(
    ranks: list[_Findings], manager: LoRAModelManager, config: VllmConfig, name: str
) -> str | None:
    applied = set().union(*(rank.applied for rank in ranks))
    left = sorted(set().union(*(rank.wanted for rank in ranks)) - applied)
    encoders = _encoder_prefixes(manager)
    if not config.model_config.supports_multimodal_inputs:
        left = [module for module in left if not module.startswith(encoders)]
    flag = None
    if left and left[0].rpartition(".")[2] in manager.disabled_embedding_modules:
        flag = "--enable-lora-embedding-modules"
    elif left and left[0].startswith(encoders):
        flag = "--enable-tower-connector-lora"
    if not (applied or flag):
        return "none of its tensors matches a module of this model"
    if not left:
        return None
    modules = left[0] + (f" and {len(left) - 1} more" if left[1:] else "")
    if config.lora_config.target_modules is not None:  # the user's own choice
        logger.warning("--lora-target-modules leaves out %r's %s.", name, modules)
        return None
    cure = f"Serve with {flag}" if flag else "Merge it into its own base model"
    return f"vLLM would leave out its {modules}, and apply only the rest. {cure}"


def _encoder_prefixes(manager: Any) -> tuple[str, ...]:
    if not hasattr(manager.model, "get_mm_mapping"):
        return ()
    mapping = manager.model.get_mm_mapping()
    return (*mapping.tower_model, *mapping.connector)


def _bad_values(adapter: LoRAModel) -> str | None:
    for name, weights in chain(adapter.loras.items(), adapter.modules_to_save.items()):
        scaling = getattr(weights, "scaling", 1)
        for part, tensor in vars(weights).items():
            if tensor is None and part in ("lora_a", "lora_b"):
                return f"it lacks {name}.{part}"
            if not torch.is_tensor(tensor):
                continue
            scaled = tensor * scaling if part == "lora_b" else tensor
            if not scaled.isfinite().all():
                return f"{name}.{part} is not finite in {name_of(tensor.dtype)}"
            if proof := HoleFinder().inspect(f"{name}.{part}", tensor):
                return f"it has a hole, as from a broken download: {proof}. {AGAIN}"
    return None
