from pathlib import Path

import pytest

from tests.support.gguf_converted import ConvertedFiles
from tests.support.gguf_models import GgufFiles


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return GgufFiles(tmp_path_factory.mktemp("gguf"))


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    return ConvertedFiles(tmp_path_factory.mktemp("converted"))


@pytest.fixture(scope="session")
def env(tmp_path_factory):
    """For a server, so that no earlier run's tokenizer can stand in for this one's."""
    import vllm.envs

    cache = tmp_path_factory.mktemp("cache")
    # These are slow to fill, and hold nothing from a GGUF file.
    for name in ("modelinfos", "platform_plugins"):
        shared = Path(vllm.envs.VLLM_CACHE_ROOT, name)
        shared.mkdir(parents=True, exist_ok=True)
        (cache / name).symlink_to(shared)
    return {"VLLM_CACHE_ROOT": str(cache)}
