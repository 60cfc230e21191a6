"""A hook that raises by mistake costs its guard, and not the server."""

import re
from contextlib import suppress
from itertools import zip_longest

import openai
import pytest
import requests

from tests.guards.test_audit import wait_for
from tests.support import overflows
from tests.support.commands import fake_distribution
from tests.support.failing_hooks import hooks
from tests.support.machines import SMALL, full
from tests.support.models import random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import PROBE, Server

pytestmark = pytest.mark.each_release

FLAGS = (*SMALL, *PROBE, "--dtype=float16")
# It is called only while the sentinel is on.
_READING = "audit", "scheduler", "take_readings"
# A server has one failing hook from each. Recovery goes off with the sentinel.
_LANES = (
    hooks("sentinel") + hooks("recovery"),
    *map(hooks, ("preflight", "headroom", "runaway")),
    [hook for hook in hooks("audit") if hook != _READING],
)
ROUNDS = [list(filter(None, failing)) for failing in zip_longest(*_LANES)]
ROUNDS.append([_READING])


@pytest.fixture
def serve(tmp_path):
    entry = "[vllm.general_plugins]\nfailing = tests.support.failing_hooks:register\n"
    site = fake_distribution(tmp_path, "failing", "1", entry)

    def start(model, failing, *flags, **env):
        env |= {"PYTHONPATH": str(site), "FAILING": " ".join(map(".".join, failing))}
        return Server(model, *FLAGS, *flags, env=env)

    return start


def call_workers(server, method, *args):
    body = {"method": method, "args": args}
    return requests.post(f"{server.url}/collective_rpc", json=body, timeout=60)


def assert_right(server, model):
    choice = server.complete(random_prompt(40, seed=3), logprobs=0)
    assert_greedy(model, choice, "float16")


def assert_off(server, guard):
    wait_for(lambda: server.metric("vllm:guard_enabled", guard=guard) == 0, 10)


def reach(server, names, folder):
    """Those of these hooks that a plain request does not."""
    if "take_over" in names:
        server.probe("corrupt_layer", name="model.layers.0.mlp.down_proj")
        with suppress(openai.InternalServerError):  # it has no recovery by then
            server.complete([1, 2, 3])
        server.probe("repair")
    if names & {"before_weights_change", "after_weights_change", "before_worker_call"}:
        call_workers(server, "reload_weights").raise_for_status()
    if "before_own_step" in names:
        server.complete([1, 2, 3], 30, ignore_eos=True)
    if "after_wake" in names:
        requests.post(f"{server.url}/sleep?level=0", timeout=60).raise_for_status()
        requests.post(f"{server.url}/wake_up", timeout=60).raise_for_status()
    if "before_saving" in names:
        call_workers(server, "save_sharded_state", str(folder)).raise_for_status()


@pytest.mark.parametrize(
    "failing",
    [ROUNDS[0], *(pytest.param(failing, marks=full) for failing in ROUNDS[1:])],
    ids=lambda failing: " ".join(map(".".join, failing)),
)
def test_every_hook(serve, checkpoints, tmp_path, failing):
    model, names = checkpoints.tiny("qwen3"), {hook for _, _, hook in failing}
    flags = []
    if "around_add_lora" in names:
        adapter, _ = overflows.lora(model, tmp_path)
        flags = ["--enable-lora", "--lora-modules", f"a={adapter}"]
    flags += [f"--no-{name}" for name, _, hook in failing if hook == "check_can_be_off"]
    with serve(model, failing, *flags) as server:
        assert_right(server, model)
        reach(server, names, tmp_path)
        choice = server.complete([1], structured_outputs={"choice": ["yes", "no"]})
        assert choice.text in ("yes", "no")
        assert_right(server, model)
        assert server.healthy()
        for guard, _, hook in failing:
            assert server.log.count(f"The {guard} guard failed in {hook},") == 1
            assert_off(server, guard)
        assert "ZeroDivisionError: a bug" in server.log
        off = {guard for guard, _, _ in failing}
        if any(guard == "sentinel" and role != "api" for guard, role, _ in failing):
            off.add("recovery")
        assert server.metric("vllm:guard_enabled") == 6 - len(off)


@full
def test_hooks_that_fail_as_their_guard_goes_off(serve, checkpoints):
    model = checkpoints.tiny("qwen3")
    first = [
        ("headroom", "worker", "before_step"),
        ("recovery", "worker", "before_step"),
        ("runaway", "api", "check_params"),
        ("runaway", "scheduler", "inspect_output"),
        ("audit", "scheduler", "request_finished"),
    ]
    then = [(guard, role, "turn_off") for guard, role, _ in first]
    with serve(model, first + then) as server:
        assert_right(server, model)
        for guard, role, _ in then:
            assert_off(server, guard)
            assert f"A bug in {guard.title()}{role.title()}.turn_off" in server.log
        assert_right(server, model)


@full
@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_one_ranks_failure_turns_it_off_on_all(serve, checkpoints, split):
    model = checkpoints.tiny("qwen3")
    # The other rank waits for this one inside the audit's `loaded`.
    failing = [("audit", "worker", "loaded"), ("recovery", "worker", "before_step")]
    rank = {"tensor": "1", "pipeline": "0"}[split]  # which sends no output
    flag = f"--{split}-parallel-size=2"
    with serve(model, failing, flag, FAILING_RANK=rank) as server:
        assert_right(server, model)
        for guard, _, _ in failing:
            assert_off(server, guard)
        assert server.metric("vllm:guard_enabled") == 4
        assert (
            server.probe("guards_running")
            == [["preflight", "headroom", "sentinel"]] * 2
        )


@full
def test_a_rescaled_model_serves_on_and_keeps_its_weights(serve, checkpoints):
    model = overflows.overflowing(checkpoints, "qwen3", overflows.stream)
    with serve(model, [("headroom", "worker", "before_weights_change")]) as server:
        for _ in range(2):  # as it fails, and once it is off
            assert not call_workers(server, "reload_weights").ok
            assert "cannot be replaced or saved" in server.log
            assert_right(server, model)
            assert_off(server, "headroom")


@full
def test_a_half_changed_model_stops_the_server(serve, checkpoints):
    model = overflows.overflowing(checkpoints, "qwen3", overflows.stream)
    with serve(model, [("preflight", "worker", "after_weights_change")]) as server:
        assert not call_workers(server, "reload_weights").ok
        with pytest.raises(openai.APIError):
            server.complete([1, 2, 3])
        assert re.search("preflight guard failed .* half changed", server.log)
