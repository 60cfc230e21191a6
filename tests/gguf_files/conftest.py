import json
from pathlib import Path

import pytest

from platform_plugins.kernels.chips import UNKNOWN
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


@pytest.fixture(scope="session")
def t4_env(tmp_path_factory):
    """An empty cache, but for the tallest tiles that `selftest --tune` could save.

    The interpreter runs a tile at a time, and these heads have real vocabularies.
    """
    cache = tmp_path_factory.mktemp("cache")
    slots = {f"gemm/{tokens}": {"rows": 256} for tokens in (1, 4, 16)}
    path = cache / "platform_plugins/tuning.json"
    path.parent.mkdir()
    chips = {UNKNOWN.family: slots}  # a simulated card's tensors are on the host
    path.write_text(json.dumps({"format": 1, "chips": chips}))
    return {"VLLM_CACHE_ROOT": str(cache)}
