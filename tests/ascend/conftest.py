import importlib
import sys

import pytest

from tests.support import npu

sys.path.insert(0, str(npu.SITE))
importlib.import_module("torch_npu")


@pytest.fixture
def delayed_launches(monkeypatch):
    import torch

    from tests.support.npu import launches

    monkeypatch.setattr(launches, "delayed", True)
    yield
    torch.npu.synchronize()
