"""The real `vllm serve` on the simulated 910B, with its launches delayed."""

import base64
import io
import json
from collections import Counter

import pytest
import torch

from tests.support import npu
from tests.support.commands import run
from tests.support.gguf_models import GgufFiles
from tests.support.machines import full
from tests.support.models import (
    TRAP_TOKEN,
    byte_tokenizer,
    random_prompt,
    tiny_model,
)
from tests.support.oracle import assert_greedy, reference_model
from tests.support.quantize import Scheme, write_quantized
from tests.support.server import PROBE, Server, startup_error

SMALL = ("--gpu-memory-utilization", 0.17, "--max-num-seqs", 16)
HALF = ("--dtype", "float16")
PROMPTS = [random_prompt(length, seed=length) for length in (1, 20, 300)]
LONG_PROMPT = random_prompt(4200, seed=0)
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "seed": 3}
EVERY_PARAMETER = {
    "min_p": 0.01,
    "presence_penalty": 0.5,
    "repetition_penalty": 1.1,
    "logit_bias": {"7": 1.0},
    "min_tokens": 12,
    "bad_words": ["no"],
    "logprobs": 2,
    "structured_outputs": {"regex": "[a-z]{40}"},
}
VENDORS = "npu_"
ATTENTION, CACHE_WRITE = "npu_fused_infer_attention_score", "npu_scatter_pa_kv_cache"


def serve(model, *flags, **options):
    return Server(model, *SMALL, *flags, card=npu.CARD, **options)


def check(server, reference=None, dtype="float16", prompts=PROMPTS, tolerance=None):
    for choice in server.complete_together(prompts, 6, logprobs=0, ignore_eos=True):
        assert_greedy(reference or server.model, choice, dtype, tolerance)


def wide_heads(checkpoints, architecture):
    """Heads of 128, as in the models that these cards serve."""
    settings = {"head_dim": 128, "max_position_embeddings": 8192}
    return checkpoints.save(
        f"{architecture}-128",
        lambda: (tiny_model(architecture, **settings), byte_tokenizer()),
    )


def steps_of(server, work):
    server.probe("start_counting_launches")
    work()
    (steps,) = server.probe("stop_counting_launches")
    return [Counter(step) for step in steps if step["tokens"]]


def decode_steps(server, batch=1, **options):
    prompts = [random_prompt(3 + 40 * i, seed=i) for i in range(batch)]
    options |= {"ignore_eos": True}
    steps = steps_of(server, lambda: server.request(prompts, 12, **options))
    steps = [step for step in steps if step["tokens"] == batch][1:]
    assert len(steps) >= 5
    return steps


def assert_lean(steps):
    print({name: n for name, n in steps[2].items() if not name.startswith("plain")})
    for step in steps:
        # The smallest weight, cache or row of logits is far larger than these.
        assert step["aicpu elements"] < 100, step
        assert step["host elements"] < 100, step
        assert step["largest copy"] < 1000, step
    # The output's thread may do its waiting during the next step.
    assert sum(step["waits"] for step in steps) <= len(steps) + 1


class TestAwqExperts:
    """One server that has every kind of layer, since each start is slow."""

    @pytest.fixture(scope="class")
    def folders(self, checkpoints, tmp_path_factory):
        return write_quantized(
            wide_heads(checkpoints, "qwen3_moe"),
            tmp_path_factory.mktemp("awq"),
            Scheme("awq"),
            modules_to_not_convert=["gate"],
        )

    @pytest.fixture(scope="class")
    def server(self, folders):
        with serve(folders[0], *PROBE, "--max-num-batched-tokens", 1000) as server:
            yield server

    def test_it_matches_transformers_on_the_vendors_operators(self, server, folders):
        # Rounding can tip a near tie between two experts.
        check(server, folders[1], tolerance=0.2)
        assert "Using ASCEND_PAGED for attention" in server.log
        assert "Using ascend for int4 weights" in server.log

    @full
    def test_a_long_prompt_in_chunks_and_then_from_the_cache(self, server, folders):
        for _ in range(2):
            check(server, folders[1], prompts=[LONG_PROMPT])
        assert server.metric("vllm:prefix_cache_hits_total") >= 4000

    @pytest.mark.parametrize("batch", [1, 9])
    def test_a_greedy_step_is_lean_and_draws_no_noise(self, server, batch):
        steps = decode_steps(server, batch)
        assert_lean(steps)
        for step in steps:
            assert step[ATTENTION] == step[CACHE_WRITE] == 2
            assert step["npu_grouped_matmul"] == 4
            assert not step["plain: log"]

    @pytest.mark.parametrize("options", [SAMPLED, SAMPLED | EVERY_PARAMETER])
    def test_a_sampled_step_is_lean(self, server, options):
        steps = decode_steps(server, **options)
        assert_lean(steps)
        assert all(step["npu_top_k_top_p"] and step["plain: log"] for step in steps)

    def test_sampling_and_grammars(self, server):
        schema = {"enum": ["alpha", "beta"]}
        options = SAMPLED | {"structured_outputs": {"json": schema}}
        first, second = server.complete_together([PROMPTS[1]] * 2, 20, **options)
        assert json.loads(first.text) in schema["enum"]
        assert first.token_ids == second.token_ids

    def test_a_passing_fault_is_recovered(self, server, folders):
        server.probe("corrupt_logits", request_id="victim", position=21, value="nan")
        answers = []

        def ask():
            options = {"request_id": "victim", "ignore_eos": True}
            answers.append(server.complete(PROMPTS[1], 6, **options))

        steps = steps_of(server, ask)
        server.probe("stop_corrupting")
        assert_greedy(folders[1], answers[0], "float16")
        assert server.metric("vllm:guard_recomputations_total") == 1
        assert max(step["largest copy"] for step in steps) < 1000


@full
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_dense_model_with_a_long_prompt_whole(checkpoints, dtype):
    flags = ("--dtype", dtype, "--max-num-batched-tokens", 8192, *PROBE)
    with serve(wide_heads(checkpoints, "llama"), *flags) as server:
        check(server, dtype=dtype)
        steps = steps_of(server, lambda: check(server, None, dtype, [LONG_PROMPT]))
    assert steps[0]["tokens"] == len(LONG_PROMPT)
    assert steps[0].keys() >= {"npu_rms_norm", "npu_mrope", "npu_swiglu"}


@full
@pytest.mark.each_release
@pytest.mark.parametrize("architecture", ["qwen2", "qwen3"])
def test_a_dense_layer_is_few_launches(checkpoints, architecture):
    """The first runs through Transformers, and the second is vLLM's own."""
    settings = {"head_dim": 128, "num_hidden_layers": 28, "initializer_range": 0.03}
    model = checkpoints.save(
        f"{architecture}-28",
        lambda: (tiny_model(architecture, **settings), byte_tokenizer()),
    )
    with serve(model, *HALF, *PROBE, "--no-audit") as server:
        check(server)
        steps = decode_steps(server)
    assert_lean(steps)
    step = steps[2]
    fused = sum(count for name, count in step.items() if name.startswith(VENDORS))
    print(f"{step['operators'] - fused} plain operators, and {fused} of the vendor's.")
    assert step["npu_mrope"] == step[ATTENTION] == 28
    assert step["npu_add_rms_norm"] >= 55
    assert step["operators"] - fused <= 167


@full
@pytest.mark.parametrize("architecture", ["gemma2", "gemma3_text", "mixtral"])
def test_windows_soft_caps_and_unquantized_experts(checkpoints, architecture):
    with serve(checkpoints.tiny(architecture), "--dtype", "bfloat16") as server:
        check(server, dtype="bfloat16")


@full
@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M"])
def test_gguf(tmp_path, kind):
    files = GgufFiles(tmp_path)
    path = files.quantized("llama", kind)
    with serve(path, *HALF, *PROBE) as server:
        check(server, files.dequantized("llama", path))
        assert_lean(decode_steps(server))


@full
def test_a_hybrid_model_copies_no_pool_of_states(checkpoints):
    with serve(checkpoints.tiny("qwen3_5_text"), *HALF, *PROBE) as server:
        check(server)
        assert_lean(decode_steps(server, 3))


@full
@pytest.mark.each_release
def test_prompt_embeddings(checkpoints):
    model = checkpoints.tiny("qwen3")
    saved = io.BytesIO()
    embed = reference_model(str(model)).get_input_embeddings()
    torch.save(embed(torch.tensor(PROMPTS[1])).detach().half(), saved)
    embeds = base64.b64encode(saved.getvalue()).decode()
    with serve(model, *HALF, "--enable-prompt-embeds") as server:
        choice = server.complete(None, 6, prompt_embeds=embeds, logprobs=0)
    choice.prompt_token_ids = PROMPTS[1]
    assert_greedy(model, choice, "float16")


@full
def test_the_founding_report(checkpoints):
    """Prompts over 4,000 tokens, on two cards, in float16."""
    with serve(wide_heads(checkpoints, "qwen2"), *HALF, "-tp", 2) as server:
        check(server, prompts=[LONG_PROMPT, PROMPTS[1]])
        assert "Setting HCCL_OP_EXPANSION_MODE=AIV" in server.log


@full
@pytest.mark.parametrize(
    "flags",
    [
        ("-tp", 2, "--fp32-reduce", "all"),
        ("-pp", 2),
        ("-tp", 2, "--distributed-executor-backend", "ray"),
    ],
    ids=["tensor", "pipeline", "ray"],
)
def test_on_two_cards(checkpoints, tmp_path, flags):
    scheme = Scheme("gptq", act_order=True)
    folders = write_quantized(wide_heads(checkpoints, "qwen2"), tmp_path, scheme)
    env = {"ASCEND_RT_VISIBLE_DEVICES": "4,6"}
    with serve(folders[0], *flags, env=env) as server:
        check(server, folders[1])
        assert ("HCCL_OP_EXPANSION_MODE" in server.log) == ("-pp" not in flags)


@full
def test_an_overflow_is_cured_and_speculation_works(checkpoints):
    ngram = {"method": "ngram", "num_speculative_tokens": 3}
    flags = (*HALF, "--speculative-config", json.dumps(ngram))
    with serve(checkpoints.trapped(), *flags) as server:
        check(server, prompts=[[5, TRAP_TOKEN]])
        assert "Headroom is widened" in server.log
        check(server, prompts=[PROMPTS[1] * 3, PROMPTS[2]])


@full
def test_saturation_mode_is_refused(checkpoints):
    env = {"INF_NAN_MODE_FORCE_DISABLE": "1"}
    log = startup_error(checkpoints.tiny("qwen3"), card=npu.CARD, env=env)
    assert "INF_NAN_MODE_FORCE_DISABLE" in log.rpartition("RuntimeError")[0]


@full
def test_selftest_runs_every_table():
    result = run("vllm-platform", "selftest", "--json", **npu.ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["device"]["name"] == "Ascend910B3"
    passed = {r["implementation"] for r in report["results"] if r["status"] == "passed"}
    assert passed >= {"ASCEND_PAGED", "ascend", "scan", "sampler", "runner"}
