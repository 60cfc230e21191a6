"""Checkpoints in FP8, MXFP4 and NVFP4, quantized and packed by compressed-tensors."""

from dataclasses import dataclass

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

# By how a preset's name begins.
_FORMATS = {
    "FP8": "float-quantized",
    "NVFP4": "nvfp4-pack-quantized",
    "MXFP4": "mxfp4-pack-quantized",
    "MXFP8": "mxfp8-quantized",
    "W8A8": "int-quantized",
}


@dataclass(frozen=True)
class Floats:
    """Used as a `Scheme` is."""

    preset: str
    method: str = "compressed-tensors"
    """Or "fp8" or "modelopt", which have the same values under other names."""

    def __str__(self):
        return f"{self.method}-{self.preset}"

    @property
    def scheme(self):
        scheme = preset_name_to_scheme(self.preset, ["Linear"])
        (scheme.format,) = (
            name for start, name in _FORMATS.items() if self.preset.startswith(start)
        )
        return scheme

    def config(self):
        scheme = self.scheme
        if self.method == "fp8":
            is_static = not scheme.input_activations.dynamic
            settings = {
                "activation_scheme": "static" if is_static else "dynamic",
                "weight_block_size": scheme.weights.block_structure,
                "modules_to_not_convert": [
                    f"model.layers.{i}.mlp.gate" for i in (0, 1)
                ],
            }
        elif self.method == "modelopt":
            algorithm = self.preset.replace("NVFP4A16", "W4A16_NVFP4")
            settings = {"quant_algo": algorithm, "ignore": ["lm_head", "*.gate"]}
        else:
            settings = {
                "format": scheme.format,
                "config_groups": {"all": scheme.model_dump(mode="json")},
                "ignore": ["lm_head", "re:.*gate$"],
            }
        return {"quant_method": self.method, **settings}

    def quantize(self, weight):
        """Returns the module's tensors, and the weight that they stand for."""
        scheme, overall = self.scheme, None
        arguments, inputs = scheme.weights, scheme.input_activations
        if arguments.strategy == "tensor_group":
            overall = generate_gparam(*weight.aminmax())
        peaks = _peaks(weight, arguments)
        scale, zero = calculate_qparams(-peaks, peaks, arguments, overall)
        rounded = fake_quantize(weight, scale, zero, arguments, global_scale=overall)
        tensors = {"weight": weight, "weight_scale": scale}
        if overall is not None:
            tensors["weight_global_scale"] = overall
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        tensors = compressor.compress(tensors, scheme)
        if inputs and inputs.dynamic is not True:
            tensors["input_scale" if overall is None else "input_global_scale"] = (
                torch.ones(1)
            )
        if self.method == "fp8" and arguments.block_structure:
            tensors["weight_scale_inv"] = tensors.pop("weight_scale")
        if self.method == "modelopt" and overall is not None:
            tensors["weight"] = tensors.pop("weight_packed")
            tensors["weight_scale_2"] = 1 / tensors.pop("weight_global_scale")[0]
        if self.method == "modelopt" and "input_global_scale" in tensors:
            tensors["input_scale"] = 1 / tensors.pop("input_global_scale")[0]
        return {
            name: t.contiguous() for name, t in tensors.items()
        }, rounded.contiguous()


def _peaks(weight, arguments):
    if arguments.strategy == "tensor":
        return weight.abs().max()
    window = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    return torch.nn.functional.max_pool2d(weight.abs()[None], window, ceil_mode=True)[0]
