"""A file's rotary embedding, as Transformers' `rope_parameters`."""

import math
from typing import Any

import torch
from gguf import Keys

from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.metadata import Metadata

FACTORS = "rope_freqs.weight"
# Llama 3.1's. Only its ratios to the two frequency factors matter.
_ORIGINAL_LENGTH = 8192
_YARN_SETTINGS = {
    "beta_fast": Keys.Rope.SCALING_YARN_BETA_FAST,
    "beta_slow": Keys.Rope.SCALING_YARN_BETA_SLOW,
    "attention_factor": Keys.Rope.SCALING_YARN_ATTN_FACTOR,
}


def rope_parameters(file: GgufFile, rotary_dim: int) -> dict[str, Any]:
    metadata = file.metadata
    theta = metadata.positive(Keys.Rope.FREQ_BASE, 10_000.0)
    scaling = _declared_scaling(metadata)
    if FACTORS in file.tensors:
        if scaling:
            raise metadata.refusal(Keys.Rope.SCALING_TYPE, f"none beside {FACTORS}")
        scaling = llama3_scaling(_read_factors(file, rotary_dim), theta)
    return {"rope_type": "default", "rope_theta": theta} | scaling


def llama3_scaling(factors: torch.Tensor, theta: float) -> dict[str, Any]:
    """The settings that give `factors`, by which the file divides each frequency.

    The file keeps only these results. Their reciprocals are flat at both ends and
    linear in the frequency between, so two points on the slope give the settings.
    """
    factors = factors.double()
    factor = float(factors[-1])
    if bool((factors == 1).all()):
        return {}
    exponents = torch.arange(len(factors), dtype=torch.float64) / len(factors)
    turns = _ORIGINAL_LENGTH * theta**-exponents / (2 * math.pi)
    blend = (1 / factors - 1 / factors[-1]) / (1 - 1 / factors[-1])

    first = max(int((factors == 1).sum()) - 1, 0)
    last = min(len(factors) - int((factors == factor).sum()), len(factors) - 1)
    candidates = [(1.0, 4.0)]
    # With fewer than two points inside the slope, one of its ends stands in.
    for a, b in ((first + 1, last - 1), (first, first + 1), (last - 1, last)):
        if 0 <= a < b < len(factors):
            width = float((turns[a] - turns[b]) / (blend[a] - blend[b]))
            low = float(turns[b] - blend[b] * width)
            candidates.append((low, low + width))
    for low, high in candidates:
        fitted = ((turns - low) / (high - low)).clamp(0, 1)
        fitted = 1 / ((1 - fitted) / factor + fitted)
        if factor > 1 and 0 < low < high and torch.allclose(fitted, factors, rtol=2e-5):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": _ORIGINAL_LENGTH,
            }
    raise CheckpointError(
        f"{FACTORS} runs from {float(factors[0]):g} to {factor:g} in a way that is "
        "not Llama 3.1's RoPE scaling, the only kind that works as a tensor."
    )


def _read_factors(file: GgufFile, rotary_dim: int) -> torch.Tensor:
    info = file.tensors[FACTORS]
    if (info.type.name, info.shape) != ("F32", (rotary_dim // 2,)):
        raise CheckpointError(
            f"{FACTORS} is {info.type.name} of shape {list(info.shape)}; it must be "
            f"F32 of shape [{rotary_dim // 2}]."
        )
    return file.read(FACTORS).view(torch.float32)


def _declared_scaling(metadata: Metadata) -> dict[str, Any]:
    # As in llama.cpp, a factor with no type is linear, and 0 means that none is set.
    kind = metadata.text(Keys.Rope.SCALING_TYPE, "linear")
    if kind not in ("none", "linear", "yarn"):
        raise metadata.refusal(Keys.Rope.SCALING_TYPE, "none, linear or yarn")
    keys = (Keys.Rope.SCALING_FACTOR, "{arch}.rope.scale_linear")
    factor = next((metadata.positive(key) for key in keys if metadata.get(key)), 1.0)
    if metadata.get(Keys.Rope.SCALING_ATTN_FACTOR) not in (None, 1):
        raise metadata.refusal(Keys.Rope.SCALING_ATTN_FACTOR, "1")
    if kind == "none" or factor == 1:
        return {}
    scaling: dict[str, Any] = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        length = metadata.integer(Keys.Rope.SCALING_ORIG_CTX_LEN)
        scaling["original_max_position_embeddings"] = length
        scaling["truncate"] = metadata.flag("{arch}.rope.scaling.yarn_truncate", True)
        for name, key in _YARN_SETTINGS.items():
            if key in metadata:
                scaling[name] = metadata.positive(key)
    return scaling
