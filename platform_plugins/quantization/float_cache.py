"""Keeps the KV cache in the model's dtype on hardware that has no quantized one."""

from typing import Any

from vllm.engine import arg_utils

from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, patch

logger = get_logger(__name__)

_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quantized_layers")


def overrule_checkpoints() -> None:
    """Later, a checkpoint's wish could not be told from the user's."""

    @patch(arg_utils, "resolve_kv_cache_dtype_string")
    def drop_the_scheme(stock: Stock, kv_cache_dtype: str, model_config: Any) -> str:
        for config in (model_config.hf_config, model_config.hf_text_config):
            settings = getattr(config, "quantization_config", None) or {}
            for section in (settings, settings.get("quantization", {})):
                if asked := [key for key in _KEYS if section.get(key)]:
                    section.update(dict.fromkeys(asked))
                    logger.info(
                        "The checkpoint's %s is set aside: this hardware's attention "
                        "keeps its cache in the model's dtype, which is more exact.",
                        asked[0],
                    )
        return stock(kv_cache_dtype, model_config)
