"""A pytest plugin for vLLM's own tests, which also prepares the servers they start."""

import gc
import inspect
import ipaddress
import json
import os
import sys
from pathlib import Path

import pytest

_REPOSITORY = str(Path(__file__).parents[4])
# These run a whole model at a card's sizes, or spawn a process, which has no card.
_NEED_A_REAL_CARD = {
    *("vllm_runner", "hf_runner", "LLM", "VllmRunner", "compare_two_settings"),
    "get_context",
}
_results = {}


def prepare():
    """vLLM's tests are a package called `tests` too, so ours must leave the path."""
    sys.addaudithook(_stay_on_this_machine)
    sys.path.insert(0, _REPOSITORY)
    import tests.support.cards.machine  # noqa: F401

    sys.path.remove(_REPOSITORY)
    for name in [name for name in sys.modules if name.split(".")[0] == "tests"]:
        del sys.modules[name]

    from vllm.model_executor.models import registry

    # vLLM would import itself again in a subprocess, which has no card.
    registry._run_in_subprocess = lambda inspect: inspect()


def _stay_on_this_machine(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    try:
        is_local = host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_local = False
    if not is_local:
        raise OSError(f"These tests may not reach {host}.")


def pytest_load_initial_conftests():
    prepare()
    from vllm.plugins import load_general_plugins

    load_general_plugins()  # as each of vLLM's processes does


def pytest_collection_modifyitems(items):
    without = set(json.loads(Path(os.environ["WITHOUT"]).read_text()))
    items[:] = [item for item in items if item.nodeid not in without]
    for item in items:
        if _NEED_A_REAL_CARD & {*item.fixturenames, *_names_in(item.function)}:
            item.add_marker(pytest.mark.skip("it needs a real card"))


def _names_in(function, depth=2):
    """With those in the functions of its module that it calls."""
    function = inspect.unwrap(function)
    for name in function.__code__.co_names:
        yield name
        called = function.__globals__.get(name)
        is_beside = getattr(called, "__globals__", None) is function.__globals__
        if depth and is_beside:
            yield from _names_in(called, depth - 1)


def pytest_runtest_setup():
    import huggingface_hub.constants
    import transformers

    transformers.set_seed(0)  # some tests fail by chance
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # one test leaves it off
    # vLLM collects after every test, which would take most of the time.
    gc.freeze()
    gc.unfreeze = lambda: None


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        failure = report.longreprtext[-4000:] if report.failed else ""
        if _results.get(report.nodeid, ("passed",))[0] == "passed":
            _results[report.nodeid] = report.outcome, failure


def pytest_sessionfinish():
    Path(os.environ["RESULTS"]).write_text(json.dumps(_results))
