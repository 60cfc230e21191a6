"""The `config.json` that a file's metadata describes."""

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from platform_plugins.quantization.gguf.architectures import architecture_of
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.hyperparameters import Config


def model_config(file: GgufFile) -> Config:
    config = architecture_of(file).config(file)
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]
    return config | {"architectures": [model_class]}
