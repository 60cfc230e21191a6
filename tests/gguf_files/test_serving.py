"""`vllm serve model.gguf`, against Transformers on the dequantized weights."""

import re
import shutil

import pytest
from transformers import AutoTokenizer

from tests.support import gguf_models
from tests.support.commands import run
from tests.support.gguf_writer import write_gguf
from tests.support.models import SMOLLM2, random_prompt
from tests.support.oracle import assert_greedy, reference_logits
from tests.support.server import PROBE, Server, startup_error

full = pytest.mark.full
FLOAT32 = ("--dtype", "float32")
PROMPTS = [random_prompt(length, seed=length) for length in (1, 17, 150)]
CHAT = [{"role": "user", "content": "What is the capital of France?"}]

GENERATE = """
import sys
from vllm import LLM, SamplingParams

llm = LLM(sys.argv[1], dtype="float32")
(result,) = llm.generate([[5, 6, 7]], SamplingParams(temperature=0, max_tokens=1))
print("token", *result.outputs[0].token_ids)
"""


def check_answers(server, reference, dtype="float32"):
    for choice in server.complete_together(PROMPTS, 8, logprobs=0, ignore_eos=True):
        assert_greedy(reference, choice, dtype)


def check_memory(server, path):
    assert sum(server.probe("weight_bytes")) <= 1.15 * path.stat().st_size


@full
def test_smollm2_chats_from_its_file_alone(files, env):
    path = files.quantized("smollm2", "Q4_K_M")
    with Server(path, *FLOAT32, *PROBE, env=env) as server:
        reply = server.client.chat.completions.create(
            model=str(path),
            messages=CHAT,
            temperature=0,
            max_tokens=40,
            extra_body={"return_token_ids": True},
        )
        assert "Paris" in reply.choices[0].message.content
        assert reply.choices[0].finish_reason == "stop"
        original = AutoTokenizer.from_pretrained(SMOLLM2)
        prompt = original.apply_chat_template(CHAT, add_generation_prompt=True)
        assert reply.prompt_token_ids == prompt["input_ids"]
        choice = server.complete(reply.prompt_token_ids, logprobs=0)
        assert_greedy(files.dequantized("smollm2", path), choice, "float32")
        check_memory(server, path)


def test_no_flag_is_needed(files, env):
    path = files.quantized("gemma2", "Q5_K_M")
    with Server(path, *PROBE, env=env) as server:
        check_answers(server, files.dequantized("gemma2", path), "bfloat16")
        check_memory(server, path)
        assert "Attempted to load" not in server.log  # vLLM's warning about a dtype


@full
@pytest.mark.parametrize(
    ("family", "preset"),
    [
        ("qwen3_moe", "Q4_0"),
        ("qwen2", "Q3_K_M"),
        ("qwen3", "IQ4_XS"),
        ("gemma", "Q2_K"),
        ("gemma3_text", "IQ3_S"),
        ("mixtral", "Q5_1"),
    ],
)
def test_answers_match_transformers(files, env, family, preset):
    path = files.quantized(family, preset)
    with Server(path, *FLOAT32, *PROBE, env=env) as server:
        check_answers(server, files.dequantized(family, path))
        check_memory(server, path)


@full
def test_a_split_file_of_mixed_types_on_two_workers(files, env, tmp_path):
    mixed = {"attn_k": "q8_0", "attn_v": "f16", "ffn_up": "iq4_nl"}
    path = files.quantized("llama", "Q4_K_M", **mixed)
    first = gguf_models.split(path, tmp_path)[0]
    flags = ("--tensor-parallel-size", 2, *FLOAT32, *PROBE)
    with Server(first, *flags, env=env) as server:
        check_answers(server, files.dequantized("llama", path))
        check_memory(server, path)


@full
def test_the_llm_class_takes_a_float_file_from_the_hubs_cache(files, env, tmp_path):
    path = files.quantized("qwen3", "BF16")
    repository, commit = tmp_path / "models--owner--name", "0" * 40
    for folder in ("refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    shutil.copy(path, repository / "snapshots" / commit)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    in_process = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    result = run(
        "python", "-c", GENERATE, "owner/name:BF16", **env | offline | in_process
    )
    logits = reference_logits(files.dequantized("qwen3", path), [5, 6, 7], [0])
    assert f"token {int(logits.argmax())}\n" in result.stdout, result.stderr
    assert "quantization=None" in result.stdout + result.stderr


def test_a_bad_file_stops_the_server_before_its_engine_starts(files, env, tmp_path):
    path = tmp_path / "cut.gguf"
    path.write_bytes(files.floats("llama").read_bytes()[:100_000])
    log = startup_error(path, env=env)
    assert f"Cannot load {path}: token_embd.weight, of shape [320, 256]" in log
    assert "EngineCore" not in log


@full
def test_markers_stop_and_stream_and_vllm_bench_reads_the_file(env, tmp_path):
    fields, tensors = gguf_models.contents("qwen3")
    tokens, kinds = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    tokens[300:303] = "<\uff5cUser\uff5c>", "<|im_end|>", "<a\u00f1o>"
    kinds[300:303] = 3, 1, 4  # control, normal and user-defined
    fields["tokenizer.chat_template"] = tokens[300] + "{{ messages[0].content }}"
    path = write_gguf(tmp_path / "model.gguf", fields, tensors)
    with Server(path, env=env) as server:
        body = {"messages": CHAT, "max_tokens": 2, "return_token_ids": True}
        replies = [
            server.post("/v1/chat/completions", **body, logit_bias={token: 100}).json()
            for token in (301, 302)
        ]
        assert replies[0]["prompt_token_ids"][0] == 300
        assert replies[0]["choices"][0]["finish_reason"] == "stop"
        assert replies[1]["choices"][0]["message"]["content"] == tokens[302] * 2
        choice = server.complete("Go", structured_outputs={"choice": ["ab", "cd"]})
        assert choice.text in ("ab", "cd")

        sizes = ("--num-prompts=2", "--random-input-len=8", "--random-output-len=2")
        flags = ("--model", path, "--base-url", server.url, *sizes)
        result = run("vllm", "bench", "serve", *flags, **env)
    assert re.search("Successful requests: +2", result.stdout), result.stderr[-3000:]
