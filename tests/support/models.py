"""The checkpoints that tests serve: two real ones, and tiny random ones."""

import random
import shutil
from functools import cache

import torch
from safetensors.torch import load_file, save_file

GRANITE_EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
PYTHIA = "EleutherAI/pythia-160m"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

VOCAB_SIZE = 320
# In the "trapped" checkpoint, this token alone overflows float16.
TRAP_TOKEN = 300

_TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 256,
}
_ARCHITECTURES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma": {},
    # The window and the caps are small so that ignoring one changes the answer.
    "gemma2": {
        "sliding_window": 24,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 5.0,
        "query_pre_attn_scalar": 4,
    },
    "gemma3_text": {
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    "mamba2": {"num_heads": 4, "n_groups": 1},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def random_prompt(length, seed):
    """Printable ASCII as token ids. After half a character, vLLM echoes the prompt."""
    return random.Random(seed).choices(range(1, 94), k=length)


class Checkpoints:
    """Writes each checkpoint once, the first time that a test asks for it."""

    def __init__(self, folder):
        self._folder = folder

    def save(self, name, build):
        """`build` returns a model and its tokenizer."""
        path = self._folder / name
        if not path.exists():
            for part in build():
                part.save_pretrained(path)
        return path

    def tiny(self, architecture):
        return self.save(
            architecture, lambda: (tiny_model(architecture), byte_tokenizer())
        )

    def remembering(self):
        """A hybrid whose state lasts and matters. An untrained one forgets at once."""

        def build():
            model = tiny_model("qwen3_5_text")
            layer = model.model.layers[0].linear_attn
            layer.A_log.data.fill_(-5)
            layer.out_proj.weight.data *= 4
            return model, byte_tokenizer()

        return self.save("remembering", build)

    def trapped(self):
        def build():
            model = tiny_model("qwen3")
            # Only the trap token has anything in channel 0, which layer 0 amplifies.
            model.model.embed_tokens.weight.data[:, 0] = 0
            model.model.embed_tokens.weight.data[TRAP_TOKEN, 0] = 1
            model.model.layers[0].self_attn.v_proj.weight.data[:, 0] = 30_000
            # The model never chooses it by itself.
            model.lm_head.weight.data[TRAP_TOKEN] = 0
            return model, byte_tokenizer()

        return self.save("trapped", build)


def tiny_model(architecture, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    settings = _TINY | _ARCHITECTURES.get(architecture, {}) | settings
    if architecture == "gpt2":
        del settings["head_dim"], settings["num_key_value_heads"]
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(architecture, **settings)
    )
    for name, parameter in model.named_parameters():
        # Transformers starts these at 0 or 1, which would hide one left unapplied.
        if name.endswith("bias") or "norm" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


@cache
def byte_tokenizer():
    """One token for each byte. Token 0 is "!", as in GPT-2, Qwen and Llama 3."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    symbols += ["<eos>", *(f"<{i}>" for i in range(257, VOCAB_SIZE))]
    tokenizer = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")


def damaged(source, folder, name, value):
    """`value` goes in one place; 0 goes everywhere, and None drops the tensor."""
    shutil.copytree(source, folder := folder / "damaged")
    tensors = {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()}
    if value is None:
        del tensors[name]
    elif value == 0:
        tensors[name].zero_()
    else:
        tensors[name].view(-1)[77] = value
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
