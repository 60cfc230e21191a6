import pytest

from tests.support.gguf_models import GgufFiles


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return GgufFiles(tmp_path_factory.mktemp("gguf"))


@pytest.fixture(scope="session")
def env(tmp_path_factory):
    """For a server, so that no earlier run's tokenizer can stand in for this one's."""
    return {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}
