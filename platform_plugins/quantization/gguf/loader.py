"""vLLM's model loader for a GGUF file, whose path is `model_config.model_weights`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig, replace
from vllm.model_executor.model_loader import BaseModelLoader, get_model_loader

from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf import METHOD
from platform_plugins.quantization.gguf.file import GgufFile, Watcher, naming
from platform_plugins.quantization.gguf.reference import is_gguf
from platform_plugins.quantization.gguf.vision import PATH_KEY, multimodal_weights
from platform_plugins.quantization.gguf.weights import (
    first_unfit_tensor,
    plan_weights,
    stream_weights,
)


class GgufLoader(BaseModelLoader):
    watch_tensor: Watcher | None = None

    def download_model(self, model_config: ModelConfig) -> None:
        """The file is already here, since the config was read from it."""

    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> Any:
        if is_gguf(model_config.model_weights):
            return super().load_model(vllm_config, model_config, prefix)
        # A draft model inherits the load format of its target.
        stock = get_model_loader(replace(self.load_config, load_format="auto"))
        return stock.load_model(vllm_config, model_config, prefix)

    def get_all_weights(
        self, model_config: ModelConfig, model: Any
    ) -> Iterator[tuple[str, torch.Tensor]]:
        file = GgufFile(Path(model_config.model_weights), self.watch_tensor)
        with naming(file.path):
            # Again, because --hf-overrides may have changed the config.
            plan = plan_weights(file, model_config.hf_text_config)
        keep_packed = model_config.quantization == METHOD
        weights = stream_weights(file, plan, keep_packed, model_config.dtype)
        mmproj = _mmproj(model_config, self.watch_tensor)
        return multimodal_weights(weights, mmproj, model_config) if mmproj else weights

    def first_unfit_tensor(self, model_config: ModelConfig) -> str | None:
        """For preflight, which wants the file's own name for it."""
        file = GgufFile(Path(model_config.model_weights))
        fault = first_unfit_tensor(file, model_config.dtype)
        if fault is None and (mmproj := _mmproj(model_config)):
            fault = first_unfit_tensor(mmproj, model_config.dtype)
            return fault and f"{mmproj.path.name}'s {fault}"
        return fault

    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        loaded = model.load_weights(self.get_all_weights(model_config, model))
        # Packed layers check themselves, and attention's scales have defaults.
        unloaded = [
            name
            for name, parameter in model.named_parameters()
            if parameter.numel() and name not in loaded and not name.endswith("_scale")
        ]
        if unloaded:
            raise CheckpointError(
                f"Cannot load {model_config.model_weights}: it has nothing for "
                f"{', '.join(unloaded)} in {type(model).__name__}."
            )


def _mmproj(model_config: ModelConfig, watch: Watcher | None = None) -> GgufFile | None:
    path = getattr(model_config.hf_config, PATH_KEY, None)
    return GgufFile(Path(path), watch) if path else None
