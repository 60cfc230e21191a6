import os

import pytest

from tests.support import models

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

# Triton decides at import whether to interpret, so these get a process of their own.
if os.environ.get("TRITON_INTERPRET") != "1":
    collect_ignore = ["interpreted"]


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return models.Checkpoints(tmp_path_factory.mktemp("checkpoints"))
