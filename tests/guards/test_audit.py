"""The audit, on devices whose output is finite and wrong."""

import json
import re
import time

import pytest
import requests

from tests.support import overflows
from tests.support.machines import SMALL, full
from tests.support.models import PYTHIA, SMOLLM2, TRAP_TOKEN, random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import Server, startup_error
from tests.sweep.tiny import write_plain

# Importing that module would patch this process too.
DEVICE = ("--worker-extension-cls", "tests.support.wrong_devices.WrongDevice")
FLAGS = (*DEVICE, *SMALL, "--dtype=float16")
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
DRAFTS = ("--speculative-config", json.dumps(NGRAM | {"prompt_lookup_min": 1}))
LONG = random_prompt(240, seed=1)
AUDITED = "vllm:guard_audited_requests_total"
DISAGREED = "vllm:guard_audit_disagreements_total"


@pytest.fixture
def model(checkpoints):
    return checkpoints.tiny("llama")


def refusal(model, fault, *flags, **options):
    log = startup_error(model, *FLAGS, *flags, env={"WRONG": fault}, **options)
    print(log[-6000:])
    return re.findall("The audit refuses to serve. (.*)", log)[-1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def status_of(server, headers=None, **body):
    body |= {"model": server.model, "prompt": LONG, "max_tokens": 20, "temperature": 0}
    url = f"{server.url}/v1/completions"
    return requests.post(url, json=body, headers=headers, timeout=60).status_code


def serve_until_audited(server, prompt):
    before = server.metric(AUDITED)
    wait_for(lambda: server.complete(prompt, 20) and server.metric(AUDITED) > before)


@full
def test_no_other_guard_sees_a_wrong_decode(model):
    with Server(model, *FLAGS, "--no-audit", env={"WRONG": "decode"}) as server:
        choice = server.complete(LONG, 8, logprobs=0, ignore_eos=True)
    with pytest.raises(AssertionError):
        assert_greedy(model, choice, "float16")


@pytest.mark.parametrize("fault", ["decode", pytest.param("nan", marks=full)])
def test_a_wrong_kernel_gives_way_to_the_next(model, fault):
    with Server(model, *FLAGS, env={"WRONG": fault}) as server:
        choice = server.complete(LONG, 8, logprobs=0, ignore_eos=True)
        assert "right without NATIVE_PAGED, so the audit serves with" in server.log
        assert "audit-" not in server.log
    assert_greedy(model, choice, "float16")


@full
@pytest.mark.parametrize(
    ("fault", "flags", "words"),
    [
        ("hit", (), "after a cached prefix.*--no-enable-prefix-caching"),
        ("stale", (), "differs from a fresh prefill.*--enforce-eager"),
        ("drafts", DRAFTS, "not the likeliest.*remove --speculative-config"),
        ("batch", (), "only in a batch"),
        ("every decode", (), "no better with --attention-backend TORCH_PAGED or"),
        (
            "decode",
            ["--attention-backend=NATIVE_PAGED"],
            "without NATIVE_PAGED: serve with --attention-backend TORCH_PAGED",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_start_up_stops_with_the_flag(model, fault, flags, words):
    assert re.search(words, refusal(model, fault, *flags))


@full
def test_a_bad_hit_in_a_model_that_goes_round_in_circles():
    flags = "--dtype=bfloat16", "--max-model-len=1024"
    assert "--no-enable-prefix-caching" in refusal(SMOLLM2, "hit", *flags)


@full
def test_it_says_when_the_dtype_is_too_coarse_to_tell():
    flags = (*SMALL, "--max-model-len=512")
    with Server(PYTHIA, *flags, "--dtype=bfloat16") as server:
        assert "The audit passes" not in server.log
        (flag,) = re.findall(r"bfloat16 is too coarse.* Serve with (.*)\.", server.log)
    with Server(PYTHIA, *flags, *flag.split()) as server:
        assert float(re.search(r"and (\S+) are allowed", server.log)[1]) < 1


@full
def test_a_stale_graph_on_a_card(model):
    flags = "--audit", "--no-enable-prefix-caching", "--max-model-len=60"
    assert "--enforce-eager" in refusal(model, "stale", *flags, card="h100")


@full
def test_a_kernel_that_only_just_passes_does_not_take_over(model):
    with Server(model, *FLAGS, env={"WRONG": "slightly"}) as server:
        assert "that gap is the model's own" in server.log
        used = re.findall(r"Using (\w+) for attention", server.log)
        assert used[0] == used[-1] == "NATIVE_PAGED"


@full
def test_it_does_not_start_again_on_the_kernel_that_failed(model, tmp_path):
    # With no compiler, NATIVE_PAGED runs TORCH_PAGED's kernel.
    env = {"WRONG": "every decode", "CC": "false", "VLLM_CACHE_ROOT": str(tmp_path)}
    log = startup_error(model, *FLAGS, env=env)
    assert "The audit refuses to serve" in log
    assert "again with --attention-backend" not in log


@full
def test_a_slow_device_is_not_held_up(model):
    with Server(model, *FLAGS, env={"WRONG": "slow"}) as server:
        seconds = re.search(r"audit passes, up to \d+ tokens, in (\S+) s", server.log)
        assert float(seconds[1]) < 25  # its first long trial has 30 steps
        assert "leaves out its longer prompts" in server.log
        assert_greedy(model, server.complete(LONG, 4, logprobs=0), "float16")


@full
@pytest.mark.parametrize("is_curable", [True, False])
def test_its_own_tokens_are_no_clients_failure(checkpoints, is_curable):
    model = overflows.overflowing(checkpoints, "qwen3", overflows.rare_stream)
    flags = (*FLAGS, "--audit-share=1", *([] if is_curable else ["--no-headroom"]))
    with Server(model, *flags) as server:
        for _ in range(30):
            # Only the audit would feed this token back to the model.
            choice = server.complete(LONG[:20], 1, logit_bias={TRAP_TOKEN: 100})
            assert choice.token_ids == [TRAP_TOKEN]
        serve_until_audited(server, LONG[:20])
        guards = (
            "failed_requests flagged_tokens recomputations traces headroom_rescales"
        )
        names = [f"vllm:guard_{name}_total" for name in guards.split()]
        for name in (*names, DISAGREED, "vllm:num_preemptions_total"):
            assert server.metric(name) == 0, name


@full
def test_it_gives_way_to_a_weight_update(model):
    flags = (*FLAGS, "--audit-share=1", "--weight-transfer-config.backend=ipc")
    with Server(model, *flags) as server:
        serve_until_audited(server, LONG)
        server.probe("go_wrong", fault="slow")  # so that an audit is under way
        wait_for(lambda: server.complete(LONG, 20) and "slow step" in server.log)
        server.post("/start_weight_update").raise_for_status()
        steps = server.log.count("slow step")
        time.sleep(3)  # the weights are on the meta device now
        assert server.log.count("slow step") == steps
        server.post("/finish_weight_update").raise_for_status()
        server.probe("go_wrong", fault=None)
        assert_greedy(model, server.complete(LONG, 4, logprobs=0), "float16")
        assert server.metric(DISAGREED) == 0


@full
def test_a_condemned_engine_comes_back_with_no_traffic(model):
    with Server(model, *FLAGS, "--audit-share=1") as server:
        server.probe("go_wrong", fault="every decode")
        wait_for(lambda: status_of(server) and not server.healthy())
        server.probe("go_wrong", fault=None)
        wait_for(server.healthy)
        assert status_of(server) == 200


@full
def test_one_engines_pass_does_not_clear_anothers_503(model):
    def is_condemned(engine):
        return status_of(server, {"X-data-parallel-rank": str(engine)}) == 503

    with Server(model, *FLAGS, "--audit-share=1", "--data-parallel-size=2") as server:
        server.probe("go_wrong", fault="every decode")
        wait_for(lambda: is_condemned(0))
        wait_for(lambda: is_condemned(1))
        server.probe("come_right", engine=1)
        wait_for(lambda: "start-up check passes" in server.log)
        time.sleep(1)
        assert not server.healthy()
        assert is_condemned(0)
        assert not is_condemned(1)
        server.probe("come_right", engine=0)
        wait_for(server.healthy)


@full
def test_observing_only_says_so(model):
    with Server(model, *FLAGS, "--guards=observe", env={"WRONG": "hit"}) as server:
        assert "The audit would stop here" in server.log
        wait_for(lambda: server.metric(DISAGREED) == 1)


@full
@pytest.mark.timeout(120)
@pytest.mark.each_release
def test_it_asks_for_no_prompt_that_a_step_cannot_hold(tmp_path):
    # vLLM 0.35 turns chunked prefill off for this model, and keeps the short step.
    model = write_plain("HrmTextForCausalLM", tmp_path)
    sizes = "--max-model-len=256", "--max-num-batched-tokens=96"
    with Server(model, *SMALL, *sizes, "--dtype=float32", "--audit-share=1") as server:
        assert "The audit passes" in server.log
        for _ in range(10):  # one stuck audit would hold up all that follow
            server.complete(LONG[:90], 20, ignore_eos=True)
        serve_until_audited(server, LONG[:20])
        assert server.metric(DISAGREED) == 0


def test_while_serving(model):
    with Server(model, *FLAGS, "--audit-share=1") as server:
        assert "The audit passes, up to" in server.log
        for name in ("prompt_tokens", "prefix_cache_queries", "generation_tokens"):
            assert server.metric(f"vllm:{name}_total") < 20  # preflight's, at most

        # Its requests count nowhere.
        def count(name):
            return server.metric(f"vllm:{name}_total") - before.get(name, 0)

        before = {}
        names = "prompt_tokens", "prefix_cache_queries", "request_success"
        before = {name: count(name) for name in names}
        serve_until_audited(server, LONG)
        sent = count("request_success")
        assert count("prompt_tokens") == count("prefix_cache_queries") == 240 * sent
        assert server.metric(DISAGREED) == 0

        # Other requests' values in a cached prefix: evicted, and nothing worse.
        # These answers are too short to show a sign, so only the sample finds it.
        server.probe("overwrite_blocks")
        spoilt = server.complete(LONG, 3, logprobs=0, ignore_eos=True)
        with pytest.raises(AssertionError):
            assert_greedy(model, spoilt, "float16")
        wait_for(lambda: server.complete(LONG, 3) and server.metric(DISAGREED))
        wait_for(lambda: "start-up check passes" in server.log)
        assert_greedy(model, server.complete(LONG, 8, logprobs=0), "float16")
        assert server.healthy()

        server.probe("go_wrong", fault="every decode")
        wait_for(lambda: status_of(server) and not server.healthy())
        assert status_of(server) == status_of(server, stream=True) == 503
        health = requests.get(f"{server.url}/health", timeout=30)
        assert health.status_code == 503
        assert "decoding differs from a fresh prefill" in health.text
