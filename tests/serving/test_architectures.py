"""Tiny random models of each family and each way of running them."""

import pytest

from tests.support.models import random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import PROBE, Server, startup_error

full = pytest.mark.full
PROMPTS = [random_prompt(length, seed=length) for length in (1, 15, 16, 17, 70, 300)]


def check_answers(server, dtype):
    for _ in range(2):  # the second time from the prefix cache
        for choice in server.complete_together(
            PROMPTS, 40, logprobs=0, ignore_eos=True
        ):
            assert_greedy(server.model, choice, dtype)


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        ("qwen2", "float32"),
        pytest.param("gemma2", "float32", marks=full),
        pytest.param("mixtral", "float32", marks=full),
        pytest.param("llama", "bfloat16", marks=full),
        pytest.param("qwen3", "float32", marks=full),
        pytest.param("gemma", "float32", marks=full),
        pytest.param("gemma3_text", "float32", marks=full),
    ],
)
def test_answers_match_transformers(checkpoints, architecture, dtype):
    flags = ("--dtype", dtype, "--max-num-batched-tokens", 48, "--max-num-seqs", 8)
    with Server(checkpoints.tiny(architecture), *flags) as server:
        check_answers(server, dtype)


@full
def test_answers_with_torch_compile(checkpoints, tmp_path):
    flags = ("--dtype", "float16", "-cc.mode=3")
    with Server(
        checkpoints.tiny("qwen3"), *flags, env={"VLLM_CACHE_ROOT": str(tmp_path)}
    ) as server:
        check_answers(server, "float16")


@full
def test_answers_survive_preemption(checkpoints):
    flags = (
        "--dtype",
        "float32",
        "--max-model-len",
        352,
        "--num-gpu-blocks-override",
        24,
        "--block-size",
        16,
    )
    with Server(checkpoints.tiny("llama"), *flags) as server:
        prompts = [random_prompt(30, seed) for seed in range(6)]
        for choice in server.complete_together(
            prompts, 150, logprobs=0, ignore_eos=True
        ):
            assert_greedy(server.model, choice, "float32")
        assert server.metric("vllm:num_preemptions_total") > 0


@full
@pytest.mark.parametrize(
    "parallel",
    ["--tensor-parallel-size", "--pipeline-parallel-size"],
)
def test_options_and_answers_with_two_workers(checkpoints, parallel):
    flags = (parallel, 2, "--dtype", "float32", "--guards", "observe", *PROBE)
    with Server(checkpoints.tiny("qwen3"), *flags) as server:
        check_answers(server, "float32")
        configs = server.probe("options")
        assert [c["guards"] for c in configs] == ["observe"] * 2


@full
@pytest.mark.parametrize(
    ("architecture", "flags", "named"),
    [
        ("mamba2", (), "state-space layers other than"),
        ("llama", ("--quantization", "experts_int8"), "experts_int8 quantization"),
        ("llama", ("--kv-cache-dtype", "fp8"), "kv_cache_dtype not supported"),
        ("llama", ("--attention-backend", "FLASH_ATTN"), "Use one of: NATIVE_PAGED"),
        ("llama", ("--kv-cache-memory-bytes", 2**50), "GiB of memory free"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(
    checkpoints, architecture, flags, named
):
    assert named in startup_error(checkpoints.tiny(architecture), *flags)
