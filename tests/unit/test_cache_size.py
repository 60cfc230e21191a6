import pytest

from cpu_plugin.memory import default_cache_bytes


@pytest.mark.parametrize(
    ("per_request", "expected"),
    [
        pytest.param(1, 8, id="no more than the requests can fill"),
        pytest.param(100, 200, id="a fifth of the free memory"),
        pytest.param(500, 500, id="room for one long request"),
        pytest.param(5000, 800, id="never all of the memory"),
    ],
)
def test_default_cache_size(per_request, expected):
    assert default_cache_bytes(1000, per_request, max_num_seqs=8) == expected
