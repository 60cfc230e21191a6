"""Quantized checkpoints, packed by the formats' own tools so that a mistake in our
unpacking cannot cancel itself: auto-round for AWQ and GPTQ, and compressed-tensors."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from tests.support.models import SMOLLM2


@dataclass(frozen=True)
class Scheme:
    method: str
    bits: int = 4
    group_size: int = 32
    symmetric: bool = False
    act_order: bool = False
    v2: bool = False

    def config(self):
        if self.method == "awq":
            settings = {"version": "gemm", "zero_point": True}
        elif self.method == "gptq":
            settings = {"sym": self.symmetric, "desc_act": self.act_order}
            settings["checkpoint_format"] = "gptq_v2" if self.v2 else "gptq"
        else:
            weights = self._arguments().model_dump(mode="json")
            weights["actorder"] = "group" if self.act_order else None
            return {
                "quant_method": self.method,
                "format": "pack-quantized",
                "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
                "ignore": ["lm_head", "re:.*gate$"],
            }
        sizes = {"bits": self.bits, "group_size": self.group_size}
        return {"quant_method": self.method, **sizes, **settings}

    def quantize(self, weight):
        """Returns the module's tensors, and the weight that they stand for."""
        columns = weight.shape[1]
        size = columns if self.group_size == -1 else self.group_size
        groups = torch.arange(columns) // size
        if self.act_order:
            groups = groups[torch.randperm(columns)]
        top = 2**self.bits - 1
        peaks = [weight[:, groups == g].abs().amax(1) for g in range(groups.max() + 1)]
        scales = (torch.stack(peaks, 1).float() * 2.4 / top).half().float()
        zeros = torch.full_like(scales, 2 ** (self.bits - 1))
        if not self.symmetric:
            zeros += torch.randint(-1, 2, zeros.shape)
        integers = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
        rounded = (integers - zeros[:, groups]) * scales[:, groups]

        pack = getattr(self, f"_pack_{self.method.split('-')[0]}")
        tensors = pack(rounded, scales, zeros)
        if self.act_order:
            # These tools no longer write act-order, so they pack its integers as a
            # weight with a scale of one.
            middle = torch.full_like(zeros, 2 ** (self.bits - 1))
            packed = pack(integers - middle[0, 0], torch.ones_like(scales), middle)
            name = "qweight" if self.method == "gptq" else "weight_packed"
            tensors[name] = packed[name]
            tensors["g_idx" if self.method == "gptq" else "weight_g_idx"] = groups.int()
        return {name: t.contiguous() for name, t in tensors.items()}, rounded

    def _pack_awq(self, weight, scales, zeros):
        from auto_round.export.export_to_awq.utils import WQLinear_GEMM

        return WQLinear_GEMM.from_linear(
            _linear(weight),
            4,
            self.group_size,
            scales=scales.T,
            zeros=zeros.T,
            device="cpu",
        ).state_dict()

    def _pack_gptq(self, weight, scales, zeros):
        from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

        packer = (qlinear_torch if self.v2 else qlinear_torch_zp).QuantLinear
        module = packer(
            self.bits, self.group_size, *weight.shape[::-1], False, g_idx=True
        )
        module.device = "cpu"
        module.pack(_linear(weight), scales, zeros, device="cpu")
        return module.state_dict()

    def _pack_compressed(self, weight, scales, zeros):
        from compressed_tensors.compressors import PackedQuantizationCompressor
        from compressed_tensors.quantization import QuantizationScheme

        signed_zeros = (zeros - 2 ** (self.bits - 1)).to(torch.int8)
        tensors = PackedQuantizationCompressor.compress(
            {
                "weight": weight,
                "weight_scale": scales,
                "weight_zero_point": signed_zeros,
            },
            QuantizationScheme(targets=["Linear"], weights=self._arguments()),
        )
        return tensors | {"weight_scale": scales.half()}

    def _arguments(self):
        from compressed_tensors.quantization import QuantizationArgs

        grouping = {"strategy": "group", "group_size": self.group_size}
        if self.group_size == -1:
            grouping = {"strategy": "channel"}
        return QuantizationArgs(
            num_bits=self.bits, symmetric=self.symmetric, **grouping
        )


def plain_smollm2(folder):
    """Its files without the subfolders."""
    source = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.*"])
    (plain := folder / "source").mkdir()
    for file in filter(Path.is_file, Path(source).iterdir()):
        (plain / file.name).symlink_to(file)
    return plain


def _linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


@torch.no_grad()
def write_quantized(source, folder, scheme, exceptions=None, **settings):
    """Writes `source` quantized and dequantized again, and returns the two folders.

    `exceptions` maps part of a module's name to changes of scheme, or to None to leave
    that module alone.
    """
    torch.manual_seed(0)
    quantized, dequantized = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        module = name.removesuffix(".weight")
        wanted = (
            "proj" in name
            or "experts" in name
            or (settings.get("lm_head") and "lm_head" in name)
        )
        changes = next(
            (c for part, c in (exceptions or {}).items() if part in name), {}
        )
        if tensor.ndim != 2 or not wanted or changes is None:
            quantized[name] = dequantized[name] = tensor.half()
            continue
        tensors, dequantized[name] = replace(scheme, **changes).quantize(tensor.float())
        quantized |= {f"{module}.{suffix}": t for suffix, t in tensors.items()}

    config = json.loads((source / "config.json").read_text()) | {"dtype": "float16"}
    with_settings = config | {"quantization_config": scheme.config() | settings}
    return (
        _write(source, folder / "quantized", quantized, with_settings),
        _write(source, folder / "dequantized", dequantized, config),
    )


def _write(source, folder, tensors, config):
    folder.mkdir(parents=True)
    for file in source.iterdir():
        if file.name not in ("config.json", "model.safetensors"):
            (folder / file.name).write_bytes(file.read_bytes())
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_fp8(source, folder):
    """One scale for each projection, as vLLM's own `fp8` checkpoints have."""
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if "proj" in name and tensor.ndim == 2:
            scale = tensors[f"{name}_scale"] = tensor.abs().max() / 448
            tensor = (tensor / scale).to(torch.float8_e4m3fn)
        tensors[name] = tensor
    config = json.loads((source / "config.json").read_text()) | {"dtype": "float16"}
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "ignored_layers": ["lm_head"],
    }
    return _write(source, folder / "fp8", tensors, config)
