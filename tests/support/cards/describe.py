"""`python -m tests.support.cards.describe CARD JSON` prints, for each named set of
engine arguments, the configuration and attention backend that vLLM resolves."""

import dataclasses
import json
import sys

import torch

from tests.support.cards import CARDS, driver


def flatten(value, path=""):
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    elif dataclasses.is_dataclass(value):
        value = {
            f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)
        }
    if not isinstance(value, dict):
        return {path: repr(value)}
    return {
        leaf: text
        for key, item in value.items()
        for leaf, text in flatten(item, f"{path}.{key}".lstrip(".")).items()
    }


def describe(arguments):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.attention.selector import _cached_get_attn_backend, get_attn_backend

    _cached_get_attn_backend.cache_clear()
    try:
        config = EngineArgs(**arguments).create_engine_config()
        model = config.model_config
        with set_current_vllm_config(config):
            backend = get_attn_backend(model.get_head_size(), model.dtype, "auto")
            linear = config.quant_config and quantized_linear(config)
    except ValueError as error:
        return {"error": str(error)}
    return {
        "attention": backend.get_name(),
        "linear": linear,
        "config": flatten(config),
    }


def quantized_linear(config):
    """What would run a large layer: one of vLLM's kernels, or a method's name."""
    from vllm.model_executor.kernels import linear as kernels
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.platforms import current_platform

    from platform_plugins.quantization.awq import AwqFormat
    from platform_plugins.quantization.stock import describe_layer

    ranking = {key: list(order) for key, order in kernels._POSSIBLE_KERNELS.items()}
    current_platform.prepare_worker(config)
    prefix = "model.layers.0.mlp.down_proj"
    layer = LinearBase(
        4096,
        4096,
        False,
        False,
        torch.half,
        config.quant_config,
        prefix,
        disable_tp=True,
    )
    name = type(layer.quant_method).__name__
    if name in ("AutoAWQMarlinLinearMethod", "AutoGPTQLinearMethod"):
        settings = config.quant_config
        like = AwqFormat(settings.weight_bits, settings.group_size, "GPTQ" in name)
        name = kernels.choose_mp_linear_kernel(describe_layer(layer, like)).__name__
    kernels._POSSIBLE_KERNELS.update(ranking)
    return name


if __name__ == "__main__":
    driver.install(CARDS[sys.argv[1]])
    from vllm.platforms import current_platform

    cases = {name: describe(case) for name, case in json.loads(sys.argv[2]).items()}
    print("\n" + json.dumps({"platform": type(current_platform).__name__, **cases}))
