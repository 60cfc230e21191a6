"""Tiny checkpoints of models that have a vision tower, and pictures for them."""

import base64
import io

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.models import byte_tokenizer, tiny_model
from tests.support.oracle import TOLERANCE

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<image>{% endif %}"
    "{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}assistant: "
)


def chat_tokenizer(*added):
    tokenizer = byte_tokenizer.__wrapped__()
    tokenizer.add_tokens(list(added))
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


# Qwen3.5-9B's released settings, less those that only give a size.
_QWEN3_5_TEXT = {
    "attention_bias": False,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "hidden_act": "silu",
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e7,
        "rope_type": "default",
    },
}
_QWEN3_5_VISION = {
    "deepstack_visual_indexes": [],
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": 3,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}


def qwen3_5(checkpoints, *edits):
    """With a vision tower and no processor, as `--language-model-only` serves it."""

    def build():
        from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

        text = tiny_model("qwen3_5_text", **_QWEN3_5_TEXT)
        text.model.layers[0].linear_attn.A_log.data.fill_(-4)  # a long memory
        for edit in edits:
            edit(text)
        sizes = dict.fromkeys(
            ("hidden_size", "intermediate_size", "out_hidden_size"), 64
        )
        sizes |= {"depth": 1, "num_heads": 2, "num_position_embeddings": 16}
        config = Qwen3_5Config(
            text_config=text.config.to_dict(),
            vision_config=_QWEN3_5_VISION | sizes,
            image_token_id=310,
            video_token_id=311,
            vision_start_token_id=312,
            vision_end_token_id=313,
        )
        model = Qwen3_5ForConditionalGeneration(config)
        model.model.language_model.load_state_dict(text.model.state_dict())
        model.lm_head.load_state_dict(text.lm_head.state_dict())
        return model, chat_tokenizer()

    return checkpoints.save("-".join(["qwen3_5", *(e.__name__ for e in edits)]), build)


def llava(checkpoints, *edits):
    """The checkpoint as vLLM reads it, and Transformers' model and processor."""
    import transformers as hf

    text = tiny_model("llama", vocab_size=328)
    text.lm_head.weight.data[94:] = 0  # so that it answers in printable ASCII
    for edit in edits:
        edit(text)
    tokenizer = chat_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 2, "image_size": 56, "patch_size": 14}
    config = hf.LlavaConfig(
        text_config=text.config,
        vision_config=hf.CLIPVisionConfig(**vision),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=16,
    )
    model = hf.LlavaForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    # Images weigh as much as words do, however large an edit has made those.
    projector = model.model.multi_modal_projector
    torch.nn.init.normal_(projector.linear_1.weight, std=0.2)
    spread = float(text.model.embed_tokens.weight.data.std())
    torch.nn.init.normal_(projector.linear_2.weight, std=spread / 4)
    processor = llava_processor(tokenizer)
    name = "-".join(["llava", *(edit.__name__ for edit in edits)])
    path = checkpoints.save(name, lambda: (model, processor))
    add_vision_model_level(path)
    return path, model, processor


def llava_processor(tokenizer):
    import transformers as hf

    return hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=tokenizer.chat_template,
    )


def add_vision_model_level(path):
    """Published checkpoints have that level, and vLLM insists on it."""
    tensors = {
        name.replace(".vision_model", "").replace(
            "_tower.", "_tower.vision_model."
        ): t.clone()
        for name, t in load_file(path / "model.safetensors").items()
    }
    save_file(tensors, path / "model.safetensors", {"format": "pt"})


def picture(seed):
    """The image, and the same as a data URL."""
    pixels = np.random.default_rng(seed).integers(0, 256, (56, 56, 3), dtype=np.uint8)
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.save(file, "png")
    return image, f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def assert_text_answer(model, choice):
    tokens = torch.tensor([choice.prompt_token_ids + choice.token_ids[:-1]])
    logits = model(tokens).logits[0, -len(choice.token_ids) :].detach()
    served = torch.tensor(choice.logprobs.token_logprobs)
    assert (logits.log_softmax(-1).amax(-1) - served).abs().max() < TOLERANCE["float16"]
