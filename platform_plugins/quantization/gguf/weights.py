"""Checks a file's tensors against a model, and streams them under its names."""

import re
from itertools import dropwhile
from typing import Any

import torch

from platform_plugins.kernels.quantized.dequantize import FLOAT_TYPES, dequantize
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf import nvfp4
from platform_plugins.quantization.gguf.architectures import (
    ARCHITECTURES,
    architecture_of,
)
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.format import packed
from platform_plugins.quantization.gguf.header import TensorInfo
from platform_plugins.quantization.gguf.layout import Target, Weights
from platform_plugins.quantization.gguf.rope import FACTORS

# llama.cpp's converter can stack the rows of matrices that share an input.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_IN_BLOCK = re.compile(r"blk\.(?P<layer>[0-9]{1,9})\.(?P<kind>\w+)(?P<suffix>.*)")
# These say how to round activations or the cache, which we keep as they are.
_ROUNDING_SCALES = (".input_scale", ".k_scale", ".v_scale")
_ONE = torch.ones((), device="cpu")

Plan = dict[str, list[Target]]


def plan_weights(file: GgufFile, config: Any) -> Plan:
    """Where each of the file's tensors goes. Refuses a file that does not fit."""
    architecture = architecture_of(file)
    wanted: Plan = {}
    for name, target in architecture.tensors(file, config):
        wanted.setdefault(name, []).append(target)
    unloaded = {
        FACTORS,
        *(architecture.unloaded(config) if architecture.unloaded else ()),
    }
    plan: Plan = {}
    unused = []
    for name in file.tensors:
        parts = [name] if name in wanted else _fused_parts(name)
        if parts and all(part in wanted for part in parts):
            plan[name] = [target for part in parts for target in wanted.pop(part)]
        elif not (
            name in unloaded or _is_scale(file, name) or _predicts_ahead(file, name)
        ):
            unused.append(name)
    model = f"a {file.metadata.architecture} model of {config.num_hidden_layers} layers"
    problems = []
    if wanted:
        problems.append(f"it lacks {_some(list(wanted))}, which {model} needs")
    if unused:
        problems.append(f"it has {_some(unused)}, which {model} would leave unused")
    if problems:
        raise CheckpointError(f"{'; and '.join(problems)}.")
    for name, targets in plan.items():
        _check_shape(file.tensors[name], targets)
        _factors(file, name)
    return plan


def stream_weights(
    file: GgufFile, plan: Plan, keep_packed: bool, dtype: torch.dtype
) -> Weights:
    """A packed matrix comes as `GgufFormat`'s tensors, in place of `weight`."""
    weights = _restored(file, plan, keep_packed, dtype)
    architecture = ARCHITECTURES.get(file.metadata.architecture)  # None for an encoder
    if architecture and architecture.regroup:
        return architecture.regroup(file, weights)
    return weights


def _restored(
    file: GgufFile, plan: Plan, keep_packed: bool, dtype: torch.dtype
) -> Weights:
    for source, targets in plan.items():
        info, shape = file.tensors[source], _whole_shape(targets)
        data = file.read(source).view(*shape[:-1], -1)
        factors = _factors(file, source)
        if len(shape) == 1:
            data = _values(info, data, factors[0])
        if unmix := targets[0].unmix:
            data = unmix(data)
        axis = _row_axis(shape)
        pieces = data.split([target.shape[axis] for target in targets], axis)
        for target, piece in zip(targets, pieces, strict=True):
            is_stacked = "{}" in target.name
            for expert, rows in enumerate(piece if is_stacked else [piece]):
                name, factor = (
                    target.name.format(expert),
                    factors[expert % len(factors)],
                )
                rows = target.reorder(rows) if target.reorder else rows
                if target.packed and keep_packed:
                    module = name.removesuffix(".weight")
                    yield f"{module}.qweight", rows
                    yield f"{module}.qweight_type", torch.tensor(int(info.type))
                    yield f"{module}.qweight_factor", factor
                    continue
                is_raw = rows.dtype == torch.uint8
                values = _values(info, rows, factor) if is_raw else rows
                if target.convert:
                    # In 16 bits, a norm's 1 + weight would lose most of a small weight.
                    values = target.convert(values.float())
                # vLLM would narrow it too, but with a warning for every tensor.
                yield name, values if target.stays_wide else values.to(dtype)


def first_unfit_tensor(file: GgufFile, dtype: torch.dtype) -> str | None:
    for name, info in file.tensors.items():
        for rows in torch.atleast_2d(file.read(name)).flatten(0, -2).split(4096):
            peak = _values(info, rows, _ONE).abs().max()
            if not peak.to(dtype).isfinite():
                short = str(dtype).removeprefix("torch.")
                return f"{name} holds {float(peak):.6g}, which is not a finite {short}"
    return None


def _values(info: TensorInfo, data: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    if dtype := FLOAT_TYPES.get(info.encoding):
        return data.view(dtype)
    weight = packed(info.type, torch.atleast_2d(data), factor)
    return dequantize(weight).view(*data.shape[:-1], -1)


def _factors(file: GgufFile, name: str) -> torch.Tensor:
    """By which an NVFP4 tensor's values are multiplied: one, or each expert's."""
    info = file.tensors[name]
    count = info.shape[0] if len(info.shape) == 3 else 1
    scale = file.tensors.get(nvfp4.scale_name(name))
    if scale is None or info.encoding != nvfp4.BLOCKS:
        return _ONE[None]
    if (scale.type.name, scale.shape) != ("F32", (count,)):
        raise CheckpointError(
            f"{scale.name} is {scale.type.name} of shape {list(scale.shape)}; it must "
            f"be F32 of shape [{count}]."
        )
    return file.read(scale.name).view(torch.float32)


def _is_scale(file: GgufFile, name: str) -> bool:
    weight = file.tensors.get(name.removesuffix("scale") + "weight")
    is_nvfp4s = weight is not None and weight.encoding == nvfp4.BLOCKS
    return is_nvfp4s or name.endswith(_ROUNDING_SCALES)


def _fused_parts(name: str) -> list[str]:
    if (found := _IN_BLOCK.fullmatch(name)) is None:
        return []
    kinds = _FUSED.get(found["kind"], ())
    return [f"blk.{found['layer']}.{kind}{found['suffix']}" for kind in kinds]


def _predicts_ahead(file: GgufFile, name: str) -> bool:
    """Whether it is in a multi-token prediction block, which only drafts tokens."""
    if (found := _IN_BLOCK.fullmatch(name)) is None:
        return False
    end = file.metadata.integer("{arch}.block_count")
    extra = file.metadata.integer("{arch}.nextn_predict_layers", 0, low=0)
    return end - extra <= int(found["layer"]) < end


def _row_axis(shape: tuple[int, ...]) -> int:
    return 1 if len(shape) == 3 else 0


def _whole_shape(targets: list[Target]) -> tuple[int, ...]:
    shape = list(targets[0].shape)
    axis = _row_axis(targets[0].shape)
    shape[axis] = sum(target.shape[axis] for target in targets)
    return tuple(shape)


def _check_shape(info: TensorInfo, targets: list[Target]) -> None:
    shape = _whole_shape(targets)
    # The converter keeps leading axes of size one, and llama-quantize drops them.
    found, needed = (list(dropwhile(lambda n: n == 1, s)) for s in (info.shape, shape))
    if found != needed:
        raise CheckpointError(
            f"{info.name} has shape {list(info.shape)}, but the model's "
            f"configuration needs {list(shape)}."
        )


def _some(names: list[str], most: int = 5) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
