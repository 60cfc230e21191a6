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
    "Prompt embeddings must be finite in the model's dtype, which here is a mock": (
        "test_prompt_embeds_valid_inputs_preserved",
        r"invalid combination of arguments - got \(Mock\)",
    ),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return fetch_tests(tmp_path_factory.mktemp("vllm"))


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

    def run(plugins):
        folder = tmp_path / ("ours" if plugins else "stock")
        return run_tests(source, suite.paths(source), hub, folder, plugins)

    stock, ours = run(plugins=False), run(plugins=True)

    passed = [test for test, (outcome, _) in stock.items() if outcome == "passed"]
    results = {test: ours.get(test, ("missing", "")) for test in passed}
    worse = {
        test: why for test, (outcome, why) in results.items() if outcome != "passed"
    }
    outcomes = Counter(outcome for outcome, _ in stock.values())
    print(f"\n{name}: {dict(outcomes)} in stock vLLM, and {len(worse)} newly fail.")
    assert len(passed) >= suite.least_passed
    harms = [f"{t}\n{why}" for t, why in worse.items() if not is_promised(t, why)]
    assert not harms, "\n\n".join(harms)
