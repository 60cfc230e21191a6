import importlib
import sys

import pytest
import torch

from tests.support import npu

sys.path.insert(0, str(npu.SITE))
importlib.import_module("torch_npu")
torch.set_num_threads(1)  # these operators are too small to share


@pytest.fixture
def delayed_launches(monkeypatch):
    from tests.support.npu import launches

    monkeypatch.setattr(launches, "delayed", True)
    yield
    torch.npu.synchronize()
