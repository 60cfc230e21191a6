import os

import pytest
import torch

from tests.support import models

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

# Each gets a process of its own, and runs only when named: Triton decides at import
# whether to interpret, and a device cannot be taken out of torch again.
collect_ignore = ["ascend"]
if os.environ.get("TRITON_INTERPRET") != "1":
    collect_ignore.append("interpreted")

# Their servers take both cores, and wait for each other's threads if one is busy. So
# they come last, when the serverless lane has ended.
_WITH_TRAINED_MODELS = (
    "reports/test_readme.py",
    "reports/test_selftest_serve.py",
    "reports/test_founding_reports.py",
    "gguf_files/test_other_plugin.py",
    "gguf_files/test_serving.py",
    "quantized/test_serving.py",
    "quantized/test_small_floats.py",
    "serving/test_llm_class.py",
    "serving/test_real_models.py",
    "guards/test_doctor.py",
    "guards/test_doctor_url.py",
    "guards/test_headroom.py",
    "guards/test_audit.py",
    "guards/test_audit_noise.py",
    "guards/test_reference.py",
)


def pytest_addoption(parser):
    parser.addoption(
        "--lane",
        choices=("servers", "serverless", "alone"),
        help="the share of the tests that one of ci/test's processes runs",
    )


def pytest_collection_modifyitems(config, items):
    if lane := config.getoption("--lane"):
        items[:] = [item for item in items if _lane_of(item) == lane]
    if lane == "servers":
        items.sort(key=_turn_of)
        torch.set_num_threads(1)  # the other core is the other lane's


def _turn_of(item):
    file = f"{item.path.parent.name}/{item.path.name}"
    return _WITH_TRAINED_MODELS.index(file) if file in _WITH_TRAINED_MODELS else -1


def _lane_of(item):
    if item.path.parent.name in ("kernels", "operations", "unit"):
        return "serverless"
    return next(filter(item.get_closest_marker, ("alone", "serverless")), "servers")


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return models.Checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    from tests.support.installs import build_releases

    return build_releases(tmp_path_factory.mktemp("releases"))
