"""Tokenizers with no vocabulary, and chat templates whose end is no stop token."""

import pytest
from transformers import AutoTokenizer

from platform_plugins.folders.turns import unlisted_turn_end
from tests.support.commands import run
from tests.support.folders import POINTER, copy_of, edit_json, last_line
from tests.support.gguf_converter import llama_cpp_source
from tests.support.machines import full
from tests.support.models import MINILM, SMOLLM2, byte_tokenizer
from tests.support.server import Server

QUESTION = [{"role": "user", "content": "Name the capital of France."}]


@full
def test_an_embedder_with_no_vocabulary(tmp_path):
    model = copy_of(MINILM, tmp_path / "m", ["tokenizer.json", "vocab.txt"])
    with Server(model, "--guards", "off") as server:
        reply = server.post("/v1/embeddings", input=["Cats purr", "Taxes rose"])
    first, second = (item["embedding"] for item in reply.json()["data"])
    assert first == pytest.approx(second)
    assert "lacks tokenizer.json or vocab.txt" in last_line(model)


@pytest.mark.parametrize(
    ("missing", "words"),
    [
        (["tokenizer.json", "vocab.json", "merges.txt"], "no vocabulary"),
        pytest.param(
            ["tokenizer*", "vocab.*", "merges.*"], "no vocabulary", marks=full
        ),
        pytest.param(["tokenizer.json", "merges.txt"], "merges.txt", marks=full),
    ],
)
def test_a_generator_with_no_vocabulary(tmp_path, missing, words):
    assert words in last_line(copy_of(SMOLLM2, tmp_path / "m", missing))


BY_HAND = """
import sys
from vllm import LLMEngine
from vllm.config import ModelConfig, VllmConfig
from vllm.plugins import load_general_plugins

load_general_plugins()
config = VllmConfig(model_config=ModelConfig(sys.argv[1]))
print("The config is built")
LLMEngine.from_vllm_config(config)
"""


@full
def test_a_config_needs_no_vocabulary_until_it_has_an_engine(tmp_path):
    model = copy_of(MINILM, tmp_path / "m", ["tokenizer.json", "vocab.txt"])
    result = run("python", "-c", BY_HAND, model, VLLM_ENABLE_V1_MULTIPROCESSING=0)
    assert "The config is built" in result.stdout
    assert "lacks tokenizer.json or vocab.txt" in result.stderr


@full
@pytest.mark.parametrize("flag", ["--skip-tokenizer-init", "--guards=observe"])
def test_token_ids_need_no_vocabulary(tmp_path, flag):
    model = copy_of(SMOLLM2, tmp_path / "m", ["tokenizer.json", "vocab.*", "merges.*"])
    with Server(model, flag) as server:
        assert len(server.complete([504, 3575, 282], 3).token_ids) == 3
        assert "The audit passes" in server.log


@full
def test_a_vocabulary_that_is_a_git_lfs_pointer(checkpoints, tmp_path):
    file = copy_of(checkpoints.tiny("llama"), tmp_path / "m") / "tokenizer.json"
    file.write_text(POINTER)
    assert f"{file} is only a Git LFS pointer" in last_line(file.parent)


@pytest.fixture
def endless(tmp_path):
    """SmolLM2, whose files all name the end of a document as the only stop."""
    model = copy_of(SMOLLM2, tmp_path / "m")
    for name in ("config.json", "generation_config.json"):
        edit_json(model / name, eos_token_id=0)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        edit_json(model / name, eos_token="<|endoftext|>")
    return model


def chat(server, **options):
    options = {"max_tokens": 40, "temperature": 0, "return_token_ids": True} | options
    reply = server.post("/v1/chat/completions", messages=QUESTION, **options)
    return reply.json()["choices"][0]


@full
@pytest.mark.parametrize("where", ["folder", "flag"])
def test_a_chat_stops_at_the_end_of_its_turn(endless, tmp_path, where):
    flags = ()
    if where == "flag":
        template = AutoTokenizer.from_pretrained(SMOLLM2).chat_template
        (tmp_path / "chat.jinja").write_text(template)
        edit_json(endless / "tokenizer_config.json", chat_template=None)
        flags += ("--chat-template", tmp_path / "chat.jinja")
    with Server(endless, *flags, "--guards", "observe") as server:
        past_it = chat(server)["token_ids"]
    assert past_it.index(2) < len(past_it) - 1
    with Server(endless, *flags) as server:
        choice = chat(server)
        assert choice["finish_reason"] == "stop"
        assert choice["token_ids"] == past_it[: past_it.index(2) + 1]
        assert choice["message"]["content"].endswith("Paris.")
        assert chat(server, ignore_eos=True)["finish_reason"] == "length"
        assert 2 not in chat(server, min_tokens=20)["token_ids"][:20]
        plain = server.complete("A list:", 3, logit_bias={2: 100})
        assert plain.token_ids == [2, 2, 2]
        assert server.metric("vllm:guard_preflight_findings_total") == 1


@full
@pytest.mark.serverless
@pytest.mark.parametrize(
    ("name", "markers", "stop", "end"),
    [
        ("Qwen-Qwen3-0.6B", "<|im_start|> <|im_end|> </think>", None, "<|im_end|>"),
        ("Qwen-Qwen3-0.6B", "<|im_start|> <|im_end|>", "<|im_end|>", None),
        ("meta-llama-Llama-3.1-8B-Instruct", "<|eot_id|>", None, "<|eot_id|>"),
        ("google-gemma-2-2b-it", "<end_of_turn>", None, "<end_of_turn>"),
        ("microsoft-Phi-3.5-mini-instruct", "<|user|> <|end|>", None, "<|end|>"),
        ("GLM-4.6", "<|user|> <|assistant|>", None, "<|user|>"),
        ("openai-gpt-oss-120b", "<|start|> <|end|> <|return|>", "<|return|>", None),
        ("upstage-Solar-Open-100B", "<|begin|> <|end|> <|flush|>", "<|flush|>", None),
        (
            "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
            "<|END_RESPONSE|> <|END_OF_TURN_TOKEN|>",
            "<|END_OF_TURN_TOKEN|>",
            None,
        ),
        ("mistralai-Mistral-Nemo-Instruct-2407", "[INST] [/INST]", None, None),
    ],
)
def test_published_templates(tmp_path, name, markers, stop, end):
    byte_tokenizer().save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, bos_token="<s>")
    tokenizer.add_tokens(markers.split(), special_tokens=True)
    template = (llama_cpp_source() / f"models/templates/{name}.jinja").read_text()
    stops = tokenizer.convert_tokens_to_ids([stop or "<eos>", "<eos>"])
    found = unlisted_turn_end(tokenizer, template, stops)
    assert (found and found.text) == end
