"""An offline Hugging Face cache, with tiny models under the tests' names."""

import copy

import transformers

from tests.support.models import DISTILGPT2, byte_tokenizer, tiny_model

_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_TINY = {
    "Qwen/Qwen3-0.6B": "qwen3",
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": "qwen3_moe",
    "Qwen/Qwen2-1.5B-Instruct": "qwen2",
    "Qwen/Qwen2.5-1.5B-Instruct": "qwen2",
    "meta-llama/Llama-3.2-1B-Instruct": "llama",
    "hmellor/tiny-random-LlamaForCausalLM": "llama",
    "vllm/tiny-random-LlamaForCausalLM": "llama",
}
_LLAVA = "llava-hf/llava-1.5-7b-hf"
# Transformers' defaults are these models' own. The tests read none of their weights.
_CONFIGS = {
    "facebook/opt-125m": ("OPTConfig", "OPTForCausalLM"),
    "facebook/opt-350m": ("OPTConfig", "OPTForCausalLM"),
    "openai-community/gpt2": ("GPT2Config", "GPT2LMHeadModel"),
    "gpt2": ("GPT2Config", "GPT2LMHeadModel"),
    _LLAVA: ("LlavaConfig", "LlavaForConditionalGeneration"),
}


def write_hub(cache, vocab_size):
    for name, architecture in _TINY.items():
        sizes = {"max_position_embeddings": 40960, "vocab_size": vocab_size}
        tiny_model(architecture, **sizes).bfloat16().save_pretrained(
            _snapshot(cache, name)
        )
    for name, (config, architecture) in _CONFIGS.items():
        made = getattr(transformers, config)(
            architectures=[architecture], dtype="float16"
        )
        made.save_pretrained(_snapshot(cache, name))
    gpt2 = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)
    for name in _TINY | _CONFIGS:
        tokenizer = gpt2 if name.endswith("gpt2") else byte_tokenizer()
        tokenizer.save_pretrained(folder := _snapshot(cache, name))
        (folder / "chat_template.jinja").write_text(_TEMPLATE)
    _llava_processor().save_pretrained(_snapshot(cache, _LLAVA))
    return cache


def _llava_processor():
    tokenizer = copy.deepcopy(byte_tokenizer())  # which other tests share
    unused = range(len(tokenizer), transformers.LlavaConfig().image_token_id)
    tokenizer.add_tokens([f"<{number}>" for number in unused])
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    images = transformers.CLIPImageProcessor(size=336, crop_size=336)
    return transformers.LlavaProcessor(
        images, tokenizer, 14, "default", num_additional_image_tokens=1
    )


def _snapshot(cache, name):
    repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs/main").write_text(commit)
    return repository / "snapshots" / commit
