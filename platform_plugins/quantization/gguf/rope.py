"""A file's rotary embedding, as Transformers' `rope_parameters`."""

import math
import reprlib
from typing import Any

import torch
from gguf import Keys

from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.metadata import Metadata

FACTORS = "rope_freqs.weight"
LONGROPE_FACTORS = {
    "short_factor": "rope_factors_short.weight",
    "long_factor": "rope_factors_long.weight",
}
YARN_TRUNCATE = "{arch}.rope.scaling.yarn_truncate"
# llama.cpp's converter stops a pair from turning by dividing its frequency by this.
_STOPPED = 1e30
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
        scaling = llama3_scaling(_read_factors(file, FACTORS, rotary_dim), theta)
    return {"rope_type": "default", "rope_theta": theta} | scaling


def proportional_parameters(file: GgufFile, head_size: int) -> dict[str, Any]:
    """Gemma 4's: frequencies are spaced over a whole head, but only the first turn."""
    metadata = file.metadata
    if _declared_scaling(metadata):
        raise metadata.refusal(Keys.Rope.SCALING_TYPE, f"none beside {FACTORS}")
    factors = _read_factors(file, FACTORS, head_size)
    turning = int((factors == 1).sum())
    if not turning or not bool((factors[turning:] >= _STOPPED).all()):
        raise CheckpointError(
            f"{FACTORS} is {reprlib.repr(factors.tolist())}; it must be ones, then "
            f"{_STOPPED:g} for each pair that does not turn."
        )
    return {
        "rope_type": "proportional",
        "rope_theta": metadata.positive(Keys.Rope.FREQ_BASE),
        "partial_rotary_factor": fraction(2 * turning, head_size),
    }


def longrope_parameters(file: GgufFile, rotary_dim: int) -> dict[str, Any]:
    """Phi-3's, which has its factors only in the models for long contexts."""
    if file.tensors.keys().isdisjoint(LONGROPE_FACTORS.values()):
        return rope_parameters(file, rotary_dim)
    metadata = file.metadata
    if metadata.text(Keys.Rope.SCALING_TYPE, "longrope") != "longrope":
        raise metadata.refusal(Keys.Rope.SCALING_TYPE, "longrope beside its factors")
    metadata.require(Keys.Rope.SCALING_FACTOR, 1, "since LongRoPE has its own factors")
    length = metadata.integer(Keys.LLM.CONTEXT_LENGTH)
    original = metadata.integer(Keys.Rope.SCALING_ORIG_CTX_LEN, low=2, high=length)
    scale = metadata.positive(Keys.Rope.SCALING_ATTN_FACTOR, 1.0)
    parameters = {
        "rope_type": "longrope",
        "rope_theta": metadata.positive(Keys.Rope.FREQ_BASE, 10_000.0),
        "factor": length / original,
        "original_max_position_embeddings": original,
        # Transformers reads the first, and vLLM the other two.
        **dict.fromkeys(("attention_factor", "short_mscale", "long_mscale"), scale),
    }
    for key, name in LONGROPE_FACTORS.items():
        factors = _read_factors(file, name, rotary_dim).tolist()
        if not all(0 < factor < math.inf for factor in factors):
            raise CheckpointError(
                f"{name} is {reprlib.repr(factors)}; all must be positive numbers."
            )
        parameters[key] = factors
    return parameters


def fraction(part: int, whole: int) -> float:
    """Readers take `int(whole * fraction)`, which rounding can leave short."""
    quotient = part / whole
    return quotient if int(whole * quotient) == part else math.nextafter(quotient, 1)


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


def _read_factors(file: GgufFile, name: str, rotary_dim: int) -> torch.Tensor:
    if (info := file.tensors.get(name)) is None:
        raise CheckpointError(f"it lacks {name}, which its rotary embedding needs.")
    if (info.type.name, info.shape) != ("F32", (rotary_dim // 2,)):
        raise CheckpointError(
            f"{name} is {info.type.name} of shape {list(info.shape)}; it must be "
            f"F32 of shape [{rotary_dim // 2}]."
        )
    return file.read(name).view(torch.float32)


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
        scaling["truncate"] = metadata.flag(YARN_TRUNCATE, True)
        metadata.require(Keys.Rope.SCALING_YARN_EXT_FACTOR, 1, "as YaRN is defined")
        for name, key in _YARN_SETTINGS.items():
            if key in metadata:
                scaling[name] = metadata.positive(key)
    return scaling
