"""Keeps a model's own RoPE base when a config or an override adds scaling to it.

Transformers 5 holds both in `rope_parameters`, and replaces that field as a whole.
"""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig
from vllm.config import ModelConfig, model
from vllm.transformers_utils import config as model_config

from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, patch
from platform_plugins.refusals import Refusal, refuse

logger = get_logger(__name__)

Fields = dict[str, Any]

# These belong to the weights, however the frequencies are scaled.
_BASE = (
    "rope_theta",
    "partial_rotary_factor",
    "mrope_section",
    "mrope_interleaved",
    "llama_4_scaling_beta",
)
_BLOCKS = ("rope_parameters", "rope_scaling")
_FIELDS = (*_BLOCKS, "rope_theta")
_SCALED_LAYERS = "full_attention"


class RopeError(Refusal, ValueError):
    pass


def join_blocks(fields: Fields, source: str) -> None:
    """Of a config file that has an older `rope_scaling` beside `rope_parameters`."""
    for section in fields.values():
        if isinstance(section, dict):
            join_blocks(section, source)
    own, added = map(fields.get, _BLOCKS)
    if not (isinstance(own, dict) and isinstance(added, dict) and own and added):
        return
    if own == added or _is_by_layer(own) or _is_by_layer(added):
        return  # such models' own classes join the two
    if conflict := _conflict(fields, own, added):
        refuse(RopeError(f"{source} contradicts itself: {conflict}. Remove one."))
        return
    is_scaling = _kind(added) != "default"
    joined = _base_of(own) | added if is_scaling else own | _base_of(added)
    fields.update(dict.fromkeys(_BLOCKS, joined))


def _conflict(fields: Fields, own: Fields, added: Fields) -> str | None:
    if len({_kind(own), _kind(added)} - {"default"}) > 1:
        return f"rope_parameters is {_kind(own)}, and rope_scaling {_kind(added)}"
    outer, inner = fields.get("rope_theta"), own.get("rope_theta")
    if outer and inner and outer != inner and "rope_theta" not in added:
        return f"rope_scaling could mean rope_theta {outer} or rope_parameters' {inner}"
    return None


def keep_base_under_overrides() -> None:
    """vLLM applies the overrides that are not objects first, and the rest later."""

    @patch(model, "get_config")
    def apply_plain_ones(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.pop("hf_overrides_kw", None) or {}
        ours = {key: given[key] for key in given if key in _FIELDS}
        others = {key: given[key] for key in given if key not in ours}
        config = stock(*args, hf_overrides_kw=others, **kwargs)
        if ours:
            config.update(_override(config, ours))
            model_config.patch_rope_parameters(config)
        _scale_queries(config.get_text_config())
        return config

    @patch(ModelConfig, "_apply_dict_overrides")
    def apply_objects(stock: Stock, config: Any, overrides: Fields) -> None:
        stock(config, _override(config, overrides))


def _scale_queries(config: Any) -> None:
    """vLLM's Mistral finds this only where Mistral's own format puts it."""
    if config.model_type != "ministral3" or hasattr(config, "llama_4_scaling"):
        return
    if beta := config.rope_parameters.get("llama_4_scaling_beta"):
        length = "original_max_position_embeddings"
        config.llama_4_scaling = {"beta": beta, length: config.rope_parameters[length]}


def _override(config: Any, overrides: Fields, merges: bool = False) -> Fields:
    """Applies those for RoPE, and returns what is left for vLLM.

    As in vLLM, a block replaces the model's scaling, but merges inside a section.
    """
    left = dict(overrides)
    for key, value in overrides.items():
        section = getattr(config, key, None) if isinstance(value, dict) else None
        if isinstance(section, PreTrainedConfig):
            left[key] = _override(section, value, merges=True)
    if overrides.keys().isdisjoint(_FIELDS):
        return left
    if not getattr(config, "rope_parameters", None):
        config = config.get_text_config()  # nothing would read them further out
    if not (own := getattr(config, "rope_parameters", None)):
        return left
    for key in _BLOCKS:
        if key in left:
            own = _rescaled(own, left.pop(key) or {}, merges)
    if theta := left.get("rope_theta"):
        (own[_SCALED_LAYERS] if _is_by_layer(own) else own)["rope_theta"] = theta
    config.rope_parameters = own
    config.standardize_rope_params()
    logger.info("With --hf-overrides, rope_parameters is %s.", config.rope_parameters)
    return left


def _rescaled(own: Fields, given: Fields, merges: bool) -> Fields:
    if _is_by_layer(own):
        by_layer = given if _is_by_layer(given) else {_SCALED_LAYERS: given}
        return own | {
            layers: _rescaled(own.get(layers) or {}, block, merges)
            for layers, block in by_layer.items()
            if block is not None
        }
    if _is_by_layer(given):
        return {
            k: block and _rescaled(own, block, merges) for k, block in given.items()
        }
    if given and given.keys().isdisjoint(("rope_type", "type")):
        return own | given  # another factor or base, for the same kind
    kept = own if merges and _kind(given) == _kind(own) else _base_of(own)
    return kept | given | {"rope_type": _kind(given)}


def _base_of(parameters: Fields) -> Fields:
    return {key: parameters[key] for key in _BASE if key in parameters}


def _kind(parameters: Mapping[str, Any]) -> str:
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    return {"mrope": "default", "su": "longrope"}.get(kind, kind)


def _is_by_layer(parameters: Fields) -> bool:
    return any(isinstance(value, dict) for value in parameters.values())
