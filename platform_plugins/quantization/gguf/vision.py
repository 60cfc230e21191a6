"""Qwen's vision encoder, which llama.cpp keeps in a second file: the mmproj."""

from typing import Any

import torch
from gguf import Keys, TokenType

from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf.file import GgufFile, naming
from platform_plugins.quantization.gguf.generation_config import token_types
from platform_plugins.quantization.gguf.hyperparameters import Config, with_sections
from platform_plugins.quantization.gguf.layout import Target, Weights
from platform_plugins.quantization.gguf.metadata import Metadata
from platform_plugins.quantization.gguf.weights import Plan, stream_weights

MMPROJ_ARCHITECTURE = "clip"
PATH_KEY = "mmproj_file"
"""In config.json, which is how the workers learn of the file."""
MODELS = {
    "qwen35": ("qwen3_5", "Qwen3_5ForConditionalGeneration"),
    "qwen35moe": ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
    "qwen3vl": ("qwen3_vl", "Qwen3VLForConditionalGeneration"),
    "qwen3vlmoe": ("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration"),
}

_KEYS = Keys.ClipVision
_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
# The converter drops the processors' budgets of pixels. These are the models' own.
_IMAGE_PIXELS = (256 * 256, 4096 * 4096)
_VIDEO_PIXELS = (64 * 64, 24 << 20)
_CHANNELS = 3
# The patch embedding is a 3-D convolution, stored as a 2-D one for each frame.
_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")
_PATCH_WEIGHT = "model.visual.patch_embed.proj.weight"


def multimodal_files(file: GgufFile, mmproj: GgufFile, text: Config) -> Config:
    """The JSON content of each file, by name. Refuses a pair that does not fit."""
    with naming(file.path):
        if file.metadata.architecture not in MODELS:
            raise file.metadata.refusal(
                Keys.General.ARCHITECTURE,
                f"one of {', '.join(MODELS)} to take an mmproj",
            )
        tokens = _vision_tokens(file.metadata)
        model_type, model_class = MODELS[file.metadata.architecture]
        text = with_sections(file.metadata, text) | {"model_type": f"{model_type}_text"}
        num_joins = file.metadata.integer(Keys.LLM.NUM_DEEPSTACK_LAYERS, 0, low=0)
    with naming(mmproj.path):
        vision = _vision_config(mmproj, text["hidden_size"], num_joins)
        _plan(mmproj, vision)
        processors = _processors(mmproj.metadata, vision)
    config = {
        "model_type": model_type,
        "architectures": [model_class],
        "dtype": text["dtype"],
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": {key: text[key] for key in text if key != "architectures"},
        "vision_config": vision,
        PATH_KEY: str(mmproj.path),
    }
    return {"config.json": config | tokens, **processors}


def multimodal_name(name: str) -> str:
    """Of one of the text model's tensors."""
    if name.startswith("model."):
        return "model.language_model." + name.removeprefix("model.")
    return name


def multimodal_weights(text: Weights, mmproj: GgufFile, model_config: Any) -> Weights:
    """Both files' tensors, under a multimodal checkpoint's names."""
    with naming(mmproj.path):
        # Again, because --hf-overrides may have changed the config.
        plan = _plan(mmproj, model_config.hf_config.vision_config.to_dict())
    for name, tensor in text:
        yield multimodal_name(name), tensor
    frames = {name: plan.pop(name) for name in _FRAMES}
    kernels = stream_weights(mmproj, frames, False, model_config.dtype)
    yield _PATCH_WEIGHT, torch.stack([kernel for _, kernel in kernels], dim=2)
    yield from stream_weights(mmproj, plan, False, model_config.dtype)


def _vision_tokens(metadata: Metadata) -> dict[str, int]:
    tokens = metadata.array(Keys.Tokenizer.LIST, str)
    whole = {
        tokens[index]: index
        for index, kind in enumerate(token_types(metadata, tokens))
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
    }
    if missing := [token for token in _TOKENS.values() if token not in whole]:
        raise CheckpointError(
            f"{Keys.Tokenizer.LIST} has no special token {', '.join(missing)}; a "
            f"model that takes an mmproj needs {', '.join(_TOKENS.values())}."
        )
    return {key: whole[token] for key, token in _TOKENS.items()}


def _vision_config(mmproj: GgufFile, text_width: int, num_joins: int) -> Config:
    """`num_joins` of its layers also feed the text model's first layers."""
    metadata = mmproj.metadata
    if metadata.architecture != MMPROJ_ARCHITECTURE:
        raise metadata.refusal(
            Keys.General.ARCHITECTURE, f"{MMPROJ_ARCHITECTURE}, as in an mmproj"
        )
    # A file that also has an audio encoder names a projector for each.
    kind = _KEYS.PROJECTOR_TYPE
    kind = kind if kind in metadata else Keys.Clip.PROJECTOR_TYPE
    if metadata.get(kind) != "qwen3vl_merger":
        raise metadata.refusal(kind, "qwen3vl_merger, as in Qwen's mmproj")
    if metadata.integer(_KEYS.PROJECTION_DIM) != text_width:
        raise metadata.refusal(
            _KEYS.PROJECTION_DIM, f"{text_width}, the model's embedding length"
        )
    deepstack = _KEYS.IS_DEEPSTACK_LAYERS
    flags = metadata.array(deepstack, bool) if deepstack in metadata else []
    if sum(flags) != num_joins:
        raise metadata.refusal(
            deepstack, f"true for {num_joins} layers, for this model"
        )
    if not metadata.flag(_KEYS.USE_GELU):
        raise metadata.refusal(_KEYS.USE_GELU, "true")
    width = metadata.integer(_KEYS.EMBEDDING_LENGTH)
    num_heads = metadata.integer(_KEYS.Attention.HEAD_COUNT)
    if width % (4 * num_heads):  # a head rotates pairs, by row and by column
        raise metadata.refusal(
            _KEYS.Attention.HEAD_COUNT, f"a divisor of a quarter of {width}"
        )
    patch_size = metadata.integer(_KEYS.PATCH_SIZE)
    side, rest = divmod(metadata.integer(_KEYS.IMAGE_SIZE), patch_size)
    if rest:
        raise metadata.refusal(_KEYS.IMAGE_SIZE, f"a multiple of {patch_size}")
    # The file's epsilon is a copy of the text model's. The encoder's own is fixed.
    return {
        "depth": metadata.integer(_KEYS.BLOCK_COUNT, high=len(mmproj.tensors)),
        "hidden_size": width,
        "hidden_act": "gelu_pytorch_tanh",
        "intermediate_size": metadata.integer(_KEYS.FEED_FORWARD_LENGTH),
        "num_heads": num_heads,
        "in_channels": _CHANNELS,
        "patch_size": patch_size,
        "spatial_merge_size": metadata.integer(_KEYS.SPATIAL_MERGE_SIZE, 2),
        "temporal_patch_size": len(_FRAMES),
        "out_hidden_size": text_width,
        "num_position_embeddings": side**2,
        "deepstack_visual_indexes": [i for i, flag in enumerate(flags) if flag],
    }


def _processors(metadata: Metadata, vision: Config) -> Config:
    mean = metadata.array(_KEYS.IMAGE_MEAN, float, _CHANNELS)
    if not all(0 <= value <= 1 for value in mean):
        raise metadata.refusal(_KEYS.IMAGE_MEAN, "three numbers from 0 to 1")
    std = metadata.array(_KEYS.IMAGE_STD, float, _CHANNELS)
    if not all(0 < value <= 1 for value in std):
        raise metadata.refusal(_KEYS.IMAGE_STD, "three numbers above 0, up to 1")
    fewest, most = _IMAGE_PIXELS
    most = metadata.integer(_KEYS.IMAGE_MAX_PIXELS, most, high=1 << 26)
    fewest = metadata.integer(_KEYS.IMAGE_MIN_PIXELS, min(fewest, most), high=most)
    edges = ("shortest_edge", "longest_edge")
    shared = {
        "processor_class": "Qwen3VLProcessor",
        "image_mean": mean,
        "image_std": std,
        "patch_size": vision["patch_size"],
        "temporal_patch_size": vision["temporal_patch_size"],
        "merge_size": vision["spatial_merge_size"],
    }
    image = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": dict(zip(edges, (fewest, most), strict=True)),
    }
    video = {
        "video_processor_type": "Qwen3VLVideoProcessor",
        "size": dict(zip(edges, _VIDEO_PIXELS, strict=True)),
    }
    return {
        "preprocessor_config.json": shared | image,
        "video_preprocessor_config.json": shared | video,
    }


def _plan(mmproj: GgufFile, vision: Config) -> Plan:
    wanted = _expected_tensors(vision)
    encoder = f"a vision encoder of {vision['depth']} layers"
    for name, target in wanted.items():
        if name not in mmproj.tensors:
            raise CheckpointError(f"it lacks {name}, which {encoder} needs.")
        if (shape := mmproj.tensors[name].shape) != target.shape:
            raise CheckpointError(
                f"{name} has shape {list(shape)}, but the encoder's configuration "
                f"needs {list(target.shape)}."
            )
    for name in mmproj.tensors:
        if name not in wanted:
            raise CheckpointError(f"it has {name}, which {encoder} would leave unused.")
    return {name: [target] for name, target in wanted.items()}


def _expected_tensors(vision: Config) -> dict[str, Target]:
    width, inner = vision["hidden_size"], vision["intermediate_size"]
    merged = width * vision["spatial_merge_size"] ** 2
    kernel = (width, _CHANNELS, vision["patch_size"], vision["patch_size"])
    modules: dict[str, tuple[str, tuple[int, ...]]] = {
        "v.patch_embd": ("patch_embed.proj", kernel),
        "v.post_ln": ("merger.norm", (width,)),
        "mm.0": ("merger.linear_fc1", (merged, merged)),
        "mm.2": ("merger.linear_fc2", (vision["out_hidden_size"], merged)),
    }
    for layer in range(vision["depth"]):
        for name, module, *sizes in (
            ("ln1", "norm1", width),
            ("attn_qkv", "attn.qkv", 3 * width, width),
            ("attn_out", "attn.proj", width, width),
            ("ln2", "norm2", width),
            ("ffn_up", "mlp.linear_fc1", inner, width),
            ("ffn_down", "mlp.linear_fc2", width, inner),
        ):
            modules[f"v.blk.{layer}.{name}"] = (f"blocks.{layer}.{module}", (*sizes,))
    for index, layer in enumerate(vision["deepstack_visual_indexes"]):
        for name, module, *sizes in (
            ("norm", "norm", merged),
            ("fc1", "linear_fc1", merged, merged),
            ("fc2", "linear_fc2", vision["out_hidden_size"], merged),
        ):
            merger = f"deepstack_merger_list.{index}.{module}"
            modules[f"v.deepstack.{layer}.{name}"] = (merger, (*sizes,))
    positions = (vision["num_position_embeddings"], width)
    tensors = {
        "v.position_embd.weight": Target("model.visual.pos_embed.weight", positions),
        _FRAMES[1]: Target(_PATCH_WEIGHT, kernel),
    }
    for name, (module, shape) in modules.items():
        tensors[f"{name}.weight"] = Target(f"model.visual.{module}.weight", shape)
        tensors[f"{name}.bias"] = Target(f"model.visual.{module}.bias", shape[:1])
    return tensors
