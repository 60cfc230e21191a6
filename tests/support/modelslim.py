"""Static W8A8 in ModelSlim's layout, which vllm-ascend reads with its own kernels."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import random_prompt
from tests.support.oracle import reference_model


def write_w8a8(source, folder):
    """The checkpoint, and the same weights as floats."""
    peaks = _input_peaks(source)
    tensors = {n: t.half() for n, t in load_file(source / "model.safetensors").items()}
    floats, description = dict(tensors), dict.fromkeys(tensors, "FLOAT")
    for layer, peak in peaks.items():
        weight = tensors[f"{layer}.weight"].float()
        scale = (weight.abs().amax(1, keepdim=True) / 127).half()
        codes = (weight / scale).round().clamp(-127, 127)
        input_scale = torch.tensor([peak / 127]).half()
        product = (input_scale.float() * scale.float()).flatten()
        parts = {
            "weight": codes.to(torch.int8),
            "weight_scale": scale,
            "weight_offset": torch.zeros_like(scale),
            "input_scale": input_scale,
            "input_offset": torch.zeros(1, dtype=torch.int8),
            "deq_scale": product.view(torch.int32).long(),
            "quant_bias": torch.zeros(len(weight), dtype=torch.int32),
        }
        tensors |= {f"{layer}.{name}": part for name, part in parts.items()}
        description |= {f"{layer}.{name}": "W8A8" for name in parts}
        floats[f"{layer}.weight"] = codes * scale

    for name, written in (("w8a8", tensors), ("floats", floats)):
        shutil.copytree(source, folder / name)
        save_file(written, folder / name / "model.safetensors", {"format": "pt"})
    description = json.dumps(description | {"model_quant_type": "W8A8"})
    (folder / "w8a8/quant_model_description.json").write_text(description)
    return folder / "w8a8", folder / "floats"


@torch.inference_mode()
def _input_peaks(source):
    """ModelSlim's recipes leave `down_proj` in floats."""
    model, peaks, hooks = reference_model(str(source)), {}, []
    for name, module in model.named_modules():
        if name.endswith("_proj") and "down" not in name:

            def note(module, inputs, name=name):
                peaks[name] = float(inputs[0].abs().max())

            hooks.append(module.register_forward_pre_hook(note))
    model(torch.tensor([random_prompt(500, seed=9)]))
    for hook in hooks:
        hook.remove()
    return peaks
