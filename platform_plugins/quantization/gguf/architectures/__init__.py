"""The architectures that are read, by their `general.architecture`."""

from gguf import Keys

from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf.architectures import (
    gemma,
    gemma4,
    glm4,
    glm4_moe,
    gpt_oss,
    llama,
    mistral3,
    phi3,
    qwen,
    qwen_hybrid,
)
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.layout import Architecture

ARCHITECTURES = {
    "llama": llama.LLAMA,
    "mistral3": mistral3.MISTRAL3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3moe": qwen.QWEN3_MOE,
    # For text, their three kinds of position are equal, and they are plain Qwen3.
    "qwen3vl": qwen.QWEN3,
    "qwen3vlmoe": qwen.QWEN3_MOE,
    "qwen3next": qwen_hybrid.QWEN3_NEXT,
    "qwen35": qwen_hybrid.QWEN3_5,
    "qwen35moe": qwen_hybrid.QWEN3_5_MOE,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "gpt-oss": gpt_oss.GPT_OSS,
    "phi3": phi3.PHI3,
    "glm4": glm4.GLM4,
    "glm4moe": glm4_moe.GLM4_MOE,
}


def architecture_of(file: GgufFile) -> Architecture:
    if file.metadata.architecture not in ARCHITECTURES:
        raise unknown_architecture(file)
    return ARCHITECTURES[file.metadata.architecture]


def unknown_architecture(file: GgufFile) -> CheckpointError:
    known = f"one of {', '.join(ARCHITECTURES)}"
    return file.metadata.refusal(Keys.General.ARCHITECTURE, known)
