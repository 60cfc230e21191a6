"""Ministral 3 and Mistral Small 3, which are Llamas with their own use of YaRN."""

from gguf import Keys

from platform_plugins.quantization.gguf import hyperparameters
from platform_plugins.quantization.gguf.architectures.llama import LLAMA
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.hyperparameters import Config
from platform_plugins.quantization.gguf.layout import Architecture

_QUERY_SCALE = Keys.Attention.TEMPERATURE_SCALE
_MSCALE = Keys.Rope.SCALING_YARN_LOG_MUL


def _config(file: GgufFile) -> Config:
    metadata, config = file.metadata, hyperparameters.dense(file, "mistral")
    config["sliding_window"] = None
    rope = config["rope_parameters"]
    if metadata.get(_MSCALE) and rope["rope_type"] == "yarn":
        rope |= {"mscale": 1.0, "mscale_all_dim": metadata.positive(_MSCALE)}
    if not metadata.get(_QUERY_SCALE):
        return config
    beta = metadata.positive(_QUERY_SCALE)
    length = metadata.integer(
        Keys.Rope.SCALING_ORIG_CTX_LEN, config["max_position_embeddings"]
    )
    original = {"original_max_position_embeddings": length}
    # Transformers reads it among RoPE's settings, and vLLM apart from them.
    rope |= {"llama_4_scaling_beta": beta} | original
    scaling = {"beta": beta} | original
    return config | {"model_type": "ministral3", "llama_4_scaling": scaling}


MISTRAL3 = Architecture(_config, LLAMA.layer)
