"""Acme's checkpoints keep each projection as Q8_0 blocks, in a tensor of bytes."""

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from platform_plugins.api import ENCODINGS, PackedWeight, WeightFormat, packed_method


class AcmeFormat(WeightFormat):
    tensor_names = ("blocks",)

    def dtype_of(self, name):
        return torch.uint8

    def decode(self, tensors, out_features, in_features):
        return PackedWeight(ENCODINGS["Q8_0"], tensors["blocks"])


class AcmeConfig(QuantizationConfig):
    def get_name(self):
        return "acme"

    def get_supported_act_dtypes(self):
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls):
        return 0

    @staticmethod
    def get_config_filenames():
        return []

    @classmethod
    def from_config(cls, config):
        return cls()

    def get_quant_method(self, layer, prefix):
        if isinstance(layer, LinearBase):
            return packed_method(layer, [AcmeFormat()], "it is Acme's format")
        return None


def register():
    register_quantization_config("acme")(AcmeConfig)
