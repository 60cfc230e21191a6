"""A sentence-transformers folder's modules, and the pooling modes that vLLM lacks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.config import ModelConfig, model
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, patch

logger = get_logger(__name__)


def _weighted_mean(states: torch.Tensor) -> torch.Tensor:
    weights = torch.arange(1, len(states) + 1, device=states.device).float()
    return weights @ states / weights.sum()


_POOLS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states: states[-1],
}
# Older files have a switch for each. Vectors are joined in this order.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_VLLMS_TYPES: dict[tuple[str, ...], str] = {
    ("cls",): "CLS",
    ("mean",): "MEAN",
    ("lasttoken",): "LAST",
}
# sentence-transformers' modules that change the vector, and that vLLM passes over.
_UNREAD = ("LayerNorm", "WeightedLayerPooling", "WordWeights", "LSTM", "CNN")
_DENSE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def read_every_mode() -> None:
    @patch(model, "get_pooling_config")
    def name_the_type(stock: Stock, name: str, revision: str | None = "main") -> Any:
        config = stock(name, revision)
        if config is None or not (modes := _modes(name, revision)):
            return config
        # Under MEAN, vLLM computes each prompt whole, which the other modes need too.
        return config | {"seq_pooling_type": _VLLMS_TYPES.get(modes, "MEAN")}


def prepare_worker(config: ModelConfig) -> None:
    if not _folder_chose_pooling(config):
        return
    modes = _modes(config.model, config.revision)
    if not modes or modes in _VLLMS_TYPES or not _POOLS.keys() >= set(modes):
        return
    from vllm.model_executor.layers.pooler.seqwise.methods import MeanPool

    logger.info("Pooling by %s, as the model's folder asks.", " and ".join(modes))

    @patch(MeanPool, "forward")
    def pool(stock: Stock, self: Any, hidden_states: Any, pooling_metadata: Any) -> Any:
        cursor = pooling_metadata.get_pooling_cursor()
        lengths = cursor.prompt_lens_cpu.tolist()
        if cursor.is_partial_prefill() or not lengths:
            return stock(self, hidden_states, pooling_metadata)
        texts = hidden_states[: sum(lengths)].float().split(lengths)
        return torch.stack([torch.cat([_POOLS[m](x) for m in modes]) for x in texts])


def faults(config: ModelConfig) -> Iterator[str]:
    """What would make the vectors differ from sentence-transformers'."""
    name, revision = config.model, config.revision
    modules = _modules(name, revision) if config.runner_type == "pooling" else []
    again = "Copy or download the model again, with its subfolders"
    for kind, folder in modules:
        settings = f"{folder}/config.json"
        if kind == "Pooling" and not _user_chose_pooling(config):
            cure = """or name the mode: --pooler-config '{"pooling_type": "MEAN"}'"""
            if not get_hf_file_to_dict(settings, name, revision):
                yield f"modules.json needs {settings}, which is absent. {again}, {cure}"
            elif unknown := set(_modes(name, revision)) - _POOLS.keys():
                known = ", ".join(_POOLS)
                yield f"{settings} has the pooling_mode {min(unknown)!r}. Use {known}"
        elif kind == "Dense":
            weights = [f"{folder}/{file}" for file in _DENSE_WEIGHTS]
            for choices in ([settings], weights):
                if not any(file_or_path_exists(name, f, revision) for f in choices):
                    yield f"modules.json needs {choices[0]}, which is absent. {again}"
        elif kind in _UNREAD:
            yield (
                f"modules.json has a {kind} module, {folder}, which vLLM would leave "
                "out. Serve it with sentence-transformers, or remove that entry"
            )


def _user_chose_pooling(config: ModelConfig) -> bool:
    return config._pooler_config_sources.get("seq_pooling_type") == "user"


def _folder_chose_pooling(config: ModelConfig) -> bool:
    source = config._pooler_config_sources.get("seq_pooling_type")
    return source == "sentence_transformers"


def _modules(name: str, revision: str | None) -> list[tuple[str, str]]:
    """The class and folder of each that is sentence-transformers' own."""
    if not file_or_path_exists(name, "modules.json", revision):
        return []
    return [
        (module["type"].rpartition(".")[2], module["path"])
        for module in get_hf_file_to_dict("modules.json", name, revision) or ()
        if module["type"].startswith(("sentence_transformers.", "pylate."))
    ]


def _modes(name: str, revision: str | None) -> tuple[str, ...]:
    """Empty if the folder has no settings for them."""
    folder = dict(_modules(name, revision)).get("Pooling")
    settings = folder and get_hf_file_to_dict(f"{folder}/config.json", name, revision)
    if not settings:
        return ()
    if mode := settings.get("pooling_mode"):
        return (mode,) if isinstance(mode, str) else tuple(mode)
    modes = tuple(mode for switch, mode in _SWITCHES.items() if settings.get(switch))
    return modes or ("mean",)  # sentence-transformers' default
