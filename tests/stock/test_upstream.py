"""None of vLLM's own tests fails only because the plugins are installed."""

import re
from collections import Counter

import pytest

from tests.stock.upstream.hub import write_hub
from tests.stock.upstream.suites import SUITES, fetch_tests, run_tests
from tests.support.machines import full
from tests.support.models import VOCAB_SIZE

pytestmark = [full, pytest.mark.each_release]

# For each promise of ours, the tests that contradict it and how they then fail.
PROMISES = {
    "The guards run in a subclass of the scheduler that vLLM chooses": (
        "test_diffusion_scheduler_is_selected_by_default",
        r"GuardedDiffusion\w*Scheduler",
    ),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return fetch_tests(tmp_path_factory.mktemp("vllm"))


def passed_in(results):
    return [test for test, (outcome, _) in results.items() if outcome == "passed"]


def is_promised(test, failure):
    return any(
        re.search(tests, test) and re.search(words, failure)
        for tests, words in PROMISES.values()
    )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if suite.starts_servers else pytest.mark.serverless)
        for name, suite in SUITES.items()
    ],
)
def test_none_newly_fails(source, tmp_path, name):
    suite = SUITES[name]
    # Some tests use GPT-2's tokens, which are too many for Triton's interpreter.
    hub = write_hub(tmp_path / "hub", VOCAB_SIZE if suite.starts_servers else 50257)
    ours = run_tests(source, suite, hub, tmp_path / "ours", plugins=True)
    passed = passed_in(ours)
    # A few run again, or a run in which nothing can pass would excuse every failure.
    stock = run_tests(
        source, suite, hub, tmp_path / "stock", plugins=False, without=passed[5:]
    )
    assert passed_in(stock)

    only_in_stock = sorted(set(passed_in(stock)) - set(passed))
    worse = {test: ours.get(test, ("missing", ""))[1] for test in only_in_stock}
    outcomes = Counter(outcome for outcome, _ in ours.values())
    print(f"\n{name}: {dict(outcomes)} with the plugins, and {len(worse)} newly fail.")
    assert len(passed) >= suite.least_passed
    harms = [f"{t}\n{why}" for t, why in worse.items() if not is_promised(t, why)]
    assert not harms, "\n\n".join(harms)
