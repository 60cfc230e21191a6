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
    for item in items:
        has_runner = {"vllm_runner", "hf_runner"} & set(item.fixturenames)
        if has_runner or {"LLM", "VllmRunner"} & set(_names_in(item.function)):
            item.add_marker(pytest.mark.skip("it needs a real card's speed"))
    # vLLM collects after every test, which would take most of the time.
    gc.freeze()
    gc.unfreeze = lambda: None


def _names_in(function):
    return inspect.unwrap(function).__code__.co_names


def pytest_runtest_setup():
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_OFFLINE = True  # one test leaves it off


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        failure = report.longreprtext[-2000:] if report.failed else ""
        if _results.get(report.nodeid, ("passed",))[0] == "passed":
            _results[report.nodeid] = report.outcome, failure


def pytest_sessionfinish():
    Path(os.environ["RESULTS"]).write_text(json.dumps(_results))
