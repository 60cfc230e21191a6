"""Tiny models with each kind of vision tower, and edits that make those overflow."""

from dataclasses import dataclass
from pathlib import Path

import torch
import transformers as hf

from tests.support import multimodal
from tests.support.models import tiny_model
from tests.support.overflows import scale

QUESTION = "What is this?"
_VOCABULARY = 336
_TOWER = r"(vision_tower|visual)\."
_SIZES = {"hidden_size": 64, "intermediate_size": 96}
_LAYERS = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}


@dataclass(frozen=True)
class Seeing:
    path: Path
    model: hf.PreTrainedModel
    processor: hf.ProcessorMixin

    @torch.inference_mode()
    def gap(self, reply, *images):
        """From the served tokens' logprobs to float32's for them, and for its own."""
        content = [*({"type": "image"} for _ in images)]
        content.append({"type": "text", "text": QUESTION})
        prompt = self.processor.apply_chat_template(
            [{"role": "user", "content": content}]
        )
        inputs = self.processor(
            text=[prompt], images=[list(images)], return_tensors="pt"
        )
        assert inputs["input_ids"][0].tolist() == reply["prompt_token_ids"]
        (choice,) = reply["choices"]
        answer = torch.tensor(choice["token_ids"])
        inputs["input_ids"] = torch.cat([inputs["input_ids"], answer[None, :-1]], 1)
        del inputs["attention_mask"]
        for name in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(answer) - 1))
        logprobs = self.model(**inputs).logits[0, -len(answer) :].log_softmax(-1)
        served = torch.tensor([t["logprob"] for t in choice["logprobs"]["content"]])
        chosen = logprobs.gather(1, answer[:, None])[:, 0]
        return max((served - chosen).abs().max(), (logprobs.amax(-1) - chosen).max())


def seeing(checkpoints, family, *edits):
    text, config, processor = _FAMILIES[family]()
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    if not config.tie_word_embeddings:
        model.lm_head.load_state_dict(text.lm_head.state_dict())
    for name, parameter in model.named_parameters():
        if "language_model" not in name and "lm_head" not in name:
            parameter.data += 0.05 * torch.randn_like(parameter)
    for edit in edits:
        edit(model)
    model.half().float()  # so that the checkpoint and the oracle hold the same weights
    name = "-".join(["seeing", family, *(edit.__name__ for edit in edits)])
    path = checkpoints.save(name, lambda: (model, processor))
    if family in ("llava", "gemma3"):
        multimodal.add_vision_model_level(path)
    return Seeing(path, model, processor)


def tower_stream(model):
    """Its blocks write about 100,000 to the stream."""
    if model.config.model_type == "gemma4":
        scale(model, rf"{_TOWER}.*post_feedforward_layernorm", 2**15)
        return
    scale(model, rf"{_TOWER}(?!.*merger).*(fc2|down_proj)\.weight", 2**17)
    scale(model, rf"{_TOWER}(?!.*merger).*(fc1|up_proj)\.weight", 4)
    if model.config.model_type == "llava":  # whose projector reads it with no norm
        scale(model, r"projector\.linear_1\.weight", 2**-9)
        scale(model, r"projector\.linear_2\.weight", 2**-9)


def tower_product(model):
    """The hidden layer of its first MLP overflows, and the stream does not."""
    scale(model, rf"{_TOWER}.*\.0\.mlp\.(linear_)?(fc1|up_proj).*weight", 2**17)
    scale(model, rf"{_TOWER}.*\.0\.mlp\.(linear_)?(fc2|down_proj).*weight", 2**-6)


def pooled_features(model):
    """Gemma 4's stream fits, until its pooler multiplies by the root of the width."""
    scale(model, rf"{_TOWER}.*1\.post_feedforward_layernorm", 2**13)


def language_stream(model):
    """Text, images, and the features that join between the blocks all grow alike."""
    scale(model, r"language_model.*(embed_tokens|o_proj|down_proj)", 2**15)
    scale(model, r"merger.*linear_fc2", 2**15)


def _tokenizer(image, **named):
    """`image` is what its chat template writes for one."""
    tokenizer = multimodal.chat_tokenizer()
    template = multimodal.CHAT_TEMPLATE.replace("<image>", image)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        eos_token="<eos>",
        pad_token="<eos>",
        extra_special_tokens=named,
        chat_template=template,
    )


def _llava():
    text = tiny_model("llama", vocab_size=_VOCABULARY)
    tokenizer = _tokenizer("<image>", image_token="<image>")
    config = hf.LlavaConfig(
        text_config=text.config,
        vision_config=hf.CLIPVisionConfig(**_LAYERS, image_size=56, patch_size=14),
        image_token_index=tokenizer.image_token_id,
        image_seq_length=16,
    )
    return text, config, multimodal.llava_processor(tokenizer)


def _gemma3():
    text = tiny_model("gemma3_text", vocab_size=_VOCABULARY)
    tokenizer = _tokenizer(
        "<start_of_image>",
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
    )
    tokenizer.add_tokens(["\n" * count for count in (1, 2, 3, 4)])
    vision = _LAYERS | {"image_size": 56, "patch_size": 14, "vision_use_head": False}
    config = hf.Gemma3Config(
        text_config=text.config,
        vision_config=hf.SiglipVisionConfig(**vision),
        mm_tokens_per_image=16,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    images = hf.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    return (
        text,
        config,
        hf.Gemma3Processor(images, tokenizer, tokenizer.chat_template, 16),
    )


def _gemma4():
    text = tiny_model(
        "gemma4_text",
        vocab_size=_VOCABULARY,
        layer_types=["sliding_attention", "full_attention"],
        global_head_dim=32,
        hidden_size_per_layer_input=0,
        pad_token_id=256,
    )
    scale(text, "q_norm", 1 / 16)
    names = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>"}
    names |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
    tokenizer = _tokenizer("<|image|>", **{f"{k}_token": v for k, v in names.items()})
    sizes = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(),
        hf.Gemma4ImageProcessor(**sizes),
        tokenizer,
        hf.Gemma4VideoProcessor(**sizes),
        tokenizer.chat_template,
        image_seq_length=70,
    )
    vision = _LAYERS | {"num_key_value_heads": 2, "head_dim": 32, "patch_size": 4}
    vision |= {"pooling_kernel_size": 2, "position_embedding_size": 128}
    config = hf.Gemma4Config(
        text_config=text.config,
        vision_config=hf.Gemma4VisionConfig(**vision, default_output_length=70),
        video_token_id=processor.video_token_id,
        **{
            f"{name}_token_id": getattr(tokenizer, f"{name}_token_id")
            for name in names.keys() - {"eoa"}
        },
    )
    return text, config, processor


def _qwen(family, plain, patch_size, rope, vision, processor, videos):
    rope = {
        "rope_type": "default",
        "rope_theta": 1e6,
        "mrope_section": [6, 5, 5],
    } | rope
    settings = {"tie_word_embeddings": False, "rope_parameters": rope}
    text = tiny_model(plain, vocab_size=_VOCABULARY, num_attention_heads=2, **settings)
    names = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    names |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    tokenizer = _tokenizer(
        "<|vision_start|><|image_pad|><|vision_end|>",
        **{f"{name}_token": token for name, token in names.items()},
    )
    vision |= _SIZES | {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
    config = hf.AutoConfig.for_model(
        family,
        text_config=text.config.to_dict() | {"model_type": f"{family}_text"},
        vision_config=vision,
        tie_word_embeddings=False,
        **{
            f"{n}_token_id": tokenizer.convert_tokens_to_ids(t)
            for n, t in names.items()
        },
    )
    sizes = {"size": {"shortest_edge": 3136, "longest_edge": 16384}}
    sizes["patch_size"] = patch_size
    parts = hf.Qwen2VLImageProcessor(**sizes), tokenizer, videos(**sizes)
    return text, config, processor(*parts, chat_template=tokenizer.chat_template)


def _qwen2_5_vl():
    vision = {"fullatt_block_indexes": [1], "window_size": 28}
    processors = hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor
    return _qwen("qwen2_5_vl", "qwen2", 14, {}, vision, *processors)


def _qwen3_vl():
    vision = {"num_position_embeddings": 25, "deepstack_visual_indexes": [0]}
    processors = hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor
    return _qwen(
        "qwen3_vl", "qwen3", 16, {"mrope_interleaved": True}, vision, *processors
    )


_FAMILIES = {
    "llava": _llava,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": _qwen3_vl,
}
