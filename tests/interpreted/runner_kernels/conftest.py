import pytest

# First, since it replaces the CUDA helpers that the runner's modules import by name.
import vllm.v1.worker.cpu.shm  # noqa: F401
from vllm.v1.worker.gpu import buffer_utils, structured_outputs

from .batches import Batch


@pytest.fixture(autouse=True)
def host_buffers(monkeypatch):
    monkeypatch.setattr(buffer_utils, "is_uva_available", lambda: True)
    monkeypatch.setattr(structured_outputs, "PIN_MEMORY", False, raising=False)


@pytest.fixture(params=["decode", "mixed", "drafts", "drafts-again"])
def batch(request):
    return Batch(request.param)
