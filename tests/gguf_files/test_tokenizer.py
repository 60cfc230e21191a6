"""The tokenizer and generation settings that come out of a file."""

import json
import random

import gguf
import pytest
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from platform_plugins.quantization.gguf import tokenizer as conversion
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.folders import config_folder, tokenizer_folder
from tests.support.gguf_models import contents, llama_cpp
from tests.support.gguf_writer import byte_level_fields, write_gguf
from tests.support.models import SMOLLM2

pytestmark = pytest.mark.serverless

TEXTS = [
    "The capital of France is Paris.",
    "It's 12345.678  or   9 000,\tI'LL say\n\n  ok?\n",
    "def f(x):\n    return x**2  # caf\u00e9 \u4f60\u597d \U0001f999",
]
CHAT = [{"role": "user", "content": TEXTS[1]}]


@pytest.fixture(scope="module")
def original():
    # AutoTokenizer would drop the rule in its tokenizer.json that isolates digits.
    return PreTrainedTokenizerFast.from_pretrained(SMOLLM2)


def convert(folder, vocabulary, family="llama"):
    fields = {k: v for k, v in contents(family)[0].items() if "tokenizer" not in k}
    path = write_gguf(folder / "vocabulary.gguf", fields | vocabulary, {})
    return path, AutoTokenizer.from_pretrained(tokenizer_folder(GgufFile(path), folder))


def assert_like_llama_cpp(path, tokenizer):
    for text in TEXTS:
        flags = ("--ids", "--no-escape", "--prompt", text)
        ids = json.loads(llama_cpp("llama-tokenize", "--model", path, *flags))
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids, skip_special_tokens=True) == text


def test_smollm2s_tokenizer_comes_back(original, tmp_path):
    _, ours = convert(tmp_path, byte_level_fields(original, "smollm"))
    assert ours.get_vocab() == original.get_vocab()
    assert ours.special_tokens_map == {
        name: getattr(original, name) for name in ours.special_tokens_map
    }
    pieces = [*"a1 \n\t'.\u00b2\u4f60", "  ", "the", "<|im_end|>", "<reponame>", "'s"]
    chance = random.Random(0)
    for text in TEXTS + ["".join(chance.choices(pieces, k=12)) for _ in range(500)]:
        ids = original.encode(text)
        assert ours.encode(text) == ids
        for skip in (False, True):
            expected = original.decode(ids, skip_special_tokens=skip)
            assert ours.decode(ids, skip_special_tokens=skip) == expected
    assert ours.apply_chat_template(CHAT) == original.apply_chat_template(CHAT)


@pytest.mark.parametrize(
    "family",
    [
        "llama-bpe",
        "qwen2",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in (
                "deepseek-v3",
                "gpt-4o",
                "tekken",
                "seed-coder",
                "viking",
                "glm4",
            )
        ),
    ],
)
def test_byte_level_families_split_text_as_llama_cpp_does(original, tmp_path, family):
    assert_like_llama_cpp(*convert(tmp_path, byte_level_fields(original, family)))


@pytest.mark.parametrize(
    ("family", "prefix"), [("llama", True), ("llama", False), ("gemma2", False)]
)
def test_sentencepiece_splits_text_as_llama_cpp_does(tmp_path, family, prefix):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*gguf.GGUFWriter.__dict__, *TEXTS[:2], *TEXTS[:2]]),
        model_prefix=tmp_path / "trained",
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        minloglevel=2,
    )
    trained = sentencepiece.SentencePieceProcessor(str(tmp_path / "trained.model"))
    kinds = gguf.TokenType
    types = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256]
    vocabulary = {
        "model": "llama",
        "tokens": trained.id_to_piece(list(range(500))),
        "scores": trained.get_score(list(range(500))),
        "token_type": [*map(int, types), *[int(kinds.NORMAL)] * (500 - len(types))],
        "unknown_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_space_prefix": prefix,
    }
    vocabulary = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    path, tokenizer = convert(tmp_path, vocabulary, family)
    assert len(tokenizer) == 500
    assert_like_llama_cpp(path, tokenizer)


@pytest.mark.parametrize(
    ("token", "kind"),
    [
        ("<\uff5cUser\uff5c>", gguf.TokenType.CONTROL),
        ("<\uff5ctool\u2581call\uff5c>", gguf.TokenType.USER_DEFINED),
        ("<a\u00f1o>", gguf.TokenType.USER_DEFINED),
        ("two words", gguf.TokenType.USER_DEFINED),
        ("<|eot_id|>", gguf.TokenType.NORMAL),
    ],
)
def test_an_added_token_stays_whole_as_in_llama_cpp(tmp_path, token, kind):
    fields = contents("llama")[0]
    fields["tokenizer.ggml.tokens"][300] = token
    fields["tokenizer.ggml.token_type"][300] = int(kind)
    path, tokenizer = convert(tmp_path, fields)
    text = f"a{token}\u00f1 {token}"
    flags = ("--ids", "--no-escape", "--prompt", text)
    ids = json.loads(llama_cpp("llama-tokenize", "--model", path, *flags))
    assert ids.count(300) == 2
    assert tokenizer.encode(text) == ids
    assert tokenizer.decode(ids) == text
    shown = tokenizer.decode(ids, skip_special_tokens=True)
    assert (token in shown) == (kind == gguf.TokenType.USER_DEFINED)


def test_named_chat_templates_are_kept(tmp_path):
    templates = {
        "tokenizer.chat_template": "A",
        "tokenizer.chat_template.tool_use": "B",
    }
    _, tokenizer = convert(tmp_path, contents("llama")[0] | templates)
    assert tokenizer.chat_template == {"default": "A", "tool_use": "B"}


def test_a_vocabulary_is_converted_once(files, tmp_path, monkeypatch):
    first = tokenizer_folder(GgufFile(files.floats("llama")), tmp_path)
    monkeypatch.delattr(conversion, "tokenizer_files")
    assert tokenizer_folder(GgufFile(files.floats("llama")), tmp_path) == first


def test_stop_tokens_and_sampling_defaults(tmp_path):
    fields, tensors = contents("llama")
    fields["tokenizer.ggml.tokens"][300:302] = ["<end_of_turn>", "<|im_end|>"]
    fields["tokenizer.ggml.token_type"][300] = int(gguf.TokenType.CONTROL)
    fields |= {
        "tokenizer.ggml.eot_token_id": 290,
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    file = GgufFile(write_gguf(tmp_path / "model.gguf", fields, tensors))
    settings = GenerationConfig.from_pretrained(config_folder(file, tmp_path))
    assert settings.eos_token_id == [256, 290, 300, 301]
    assert (settings.temperature, settings.top_k) == (0.6, 20)


def test_gpt_oss_goes_on_past_the_end_of_a_message(tmp_path):
    fields, tensors = contents("llama")
    fields["tokenizer.ggml.tokens"][300:303] = ["<|end|>", "<|return|>", "<|call|>"]
    fields["tokenizer.ggml.eot_token_id"] = 300
    file = GgufFile(write_gguf(tmp_path / "model.gguf", fields, tensors))
    settings = GenerationConfig.from_pretrained(config_folder(file, tmp_path))
    assert settings.eos_token_id == [256, 301, 302]
