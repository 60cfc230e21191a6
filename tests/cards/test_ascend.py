"""The real `vllm serve` on the simulated 910B, with its launches delayed."""

import json

import pytest

from tests.support import npu
from tests.support.commands import run
from tests.support.gguf_models import GgufFiles
from tests.support.models import (
    TRAP_TOKEN,
    byte_tokenizer,
    random_prompt,
    tiny_model,
)
from tests.support.oracle import assert_greedy
from tests.support.quantize import Scheme, write_quantized
from tests.support.server import PROBE, Server, startup_error

pytestmark = pytest.mark.full
SMALL = ("--gpu-memory-utilization", 0.17, "--max-num-seqs", 16)
HALF = ("--dtype", "float16")
PROMPTS = [random_prompt(length, seed=length) for length in (1, 20, 300)]
LONG_PROMPT = random_prompt(4200, seed=0)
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
    return steps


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

    def test_a_long_prompt_in_chunks_and_then_from_the_cache(self, server, folders):
        for _ in range(2):
            check(server, folders[1], prompts=[LONG_PROMPT])
        assert server.metric("vllm:prefix_cache_hits_total") >= 4000

    @pytest.mark.parametrize("batch", [1, 9])
    def test_a_step_launches_once_a_layer_and_never_waits(self, server, batch):
        prompts = [random_prompt(3 + 40 * i, seed=i) for i in range(batch)]
        steps = steps_of(server, lambda: server.request(prompts, 5, ignore_eos=True))
        assert len(steps) >= 5
        for step in steps:
            assert step[ATTENTION] == step[CACHE_WRITE] == 2
            assert step["device_to_host"] == 0
            assert step["npu_grouped_matmul"] == 4

    def test_sampling_and_grammars(self, server):
        schema = {"enum": ["alpha", "beta"]}
        options = {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "seed": 3}
        options |= {"presence_penalty": 0.5, "structured_outputs": {"json": schema}}
        first, second = server.complete_together([PROMPTS[1]] * 2, 20, **options)
        assert json.loads(first.text) in schema["enum"]
        assert first.token_ids == second.token_ids

    def test_a_passing_fault_is_recovered(self, server, folders):
        server.probe("corrupt_logits", request_id="victim", position=21, value="nan")
        choice = server.complete(PROMPTS[1], 6, request_id="victim", ignore_eos=True)
        server.probe("stop_corrupting")
        assert_greedy(folders[1], choice, "float16")
        assert server.metric("vllm:guard_recomputations_total") == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_dense_model_with_a_long_prompt_whole(checkpoints, dtype):
    flags = ("--dtype", dtype, "--max-num-batched-tokens", 8192, *PROBE)
    with serve(wide_heads(checkpoints, "llama"), *flags) as server:
        check(server, dtype=dtype)
        steps = steps_of(server, lambda: check(server, None, dtype, [LONG_PROMPT]))
    assert 6 <= len(steps) <= 7  # async scheduling may run one step too many
    assert steps[0].keys() >= {"npu_rms_norm", "npu_rotary_mul", "npu_swiglu"}


@pytest.mark.parametrize("architecture", ["gemma2", "gemma3_text", "mixtral"])
def test_windows_soft_caps_and_unquantized_experts(checkpoints, architecture):
    with serve(checkpoints.tiny(architecture), "--dtype", "bfloat16") as server:
        check(server, dtype="bfloat16")


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M"])
def test_gguf(tmp_path, kind):
    files = GgufFiles(tmp_path)
    path = files.quantized("llama", kind)
    with serve(path, *HALF) as server:
        check(server, files.dequantized("llama", path))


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


def test_an_overflow_is_cured_and_speculation_works(checkpoints):
    ngram = {"method": "ngram", "num_speculative_tokens": 3}
    flags = (*HALF, "--speculative-config", json.dumps(ngram))
    with serve(checkpoints.trapped(), *flags) as server:
        check(server, prompts=[[5, TRAP_TOKEN]])
        assert "Headroom is widened" in server.log
        check(server, prompts=[PROMPTS[1] * 3, PROMPTS[2]])


def test_saturation_mode_is_refused(checkpoints):
    env = {"INF_NAN_MODE_FORCE_DISABLE": "1"}
    log = startup_error(checkpoints.tiny("qwen3"), card=npu.CARD, env=env)
    assert "INF_NAN_MODE_FORCE_DISABLE" in log.rpartition("RuntimeError")[0]


def test_selftest_runs_every_table():
    result = run("vllm-platform", "selftest", "--json", **npu.ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["device"]["name"] == "Ascend910B3"
    passed = {r["implementation"] for r in report["results"] if r["status"] == "passed"}
    assert passed >= {"ASCEND_PAGED", "ascend"}
