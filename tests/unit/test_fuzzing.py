"""Whatever a parser of ours is given, it returns, or raises its own named error.

FUZZ_EXAMPLES=100000 makes the seeded run a long one.
"""

import contextlib
import json
import os

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from platform_plugins.guards.runaway import runs as runaway
from platform_plugins.kernels import tuned
from platform_plugins.options import CONFIG_KEY, OptionError, Options, read_options
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.files import refuse_damaged_files
from platform_plugins.quantization.formats import settings as quantization

fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 200)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

AWKWARD = (
    "",
    "4",
    "-1",
    "4.0",
    "9" * 400,
    "\u0663",
    "\x00",
    "true",
    "(",
    "all",
    "{}",
    "[" * 5000,
)
scalars = (
    st.none()
    | st.booleans()
    | st.sampled_from([4, 8, 128, -1, *AWKWARD])
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
)


def json_with(*keys):
    """Objects whose keys, at any depth, are often those that the parser looks for."""
    names = st.sampled_from(keys) | st.sampled_from(AWKWARD)
    values = st.recursive(
        scalars,
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3)
        ),
        max_leaves=6,
    )
    return st.dictionaries(st.sampled_from(keys), values, max_size=3)


def files_of(objects):
    whole = objects.map(lambda content: json.dumps(content).encode())
    return whole | st.binary(max_size=20) | st.sampled_from(AWKWARD).map(str.encode)


@fuzz
@given(json_with(*Options.model_fields))
def test_options(given):
    with contextlib.suppress(OptionError):
        options = read_options({CONFIG_KEY: given})
        assert read_options({CONFIG_KEY: options.model_dump(mode="json")}) == options


@fuzz
@given(
    st.sampled_from(["awq", "gptq"]),
    json_with("bits", "w_bit", "group_size", "sym", "version", "format", "dynamic"),
)
def test_quantization_settings(method, changes):
    given = {"quant_method": method, "bits": 4, "group_size": 128} | changes
    with contextlib.suppress(CheckpointError):
        clean = quantization.normalize(given, "the file")
        assert clean["bits"] in (4, 8)
        assert quantization.normalize(clean, "the file") == clean


@fuzz
@given(files_of(json_with("bits")))
def test_a_settings_file(data):
    with contextlib.suppress(CheckpointError):
        assert isinstance(quantization.parse_settings(data, "the file"), dict)


@fuzz
@given(data=files_of(json_with("weight_map")))
def test_a_checkpoints_index(tmp_path, data):
    (tmp_path / "model.safetensors.index.json").write_bytes(data)
    try:
        refuse_damaged_files(tmp_path)
    except CheckpointError as error:
        named = str(error)
        assert "model.safetensors.index.json" in named


@fuzz
@given(data=files_of(json_with("chips", "rows", "gemm/16").map({"format": 1}.__or__)))
def test_saved_launch_settings(tmp_path, monkeypatch, data):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    tuned.path().parent.mkdir(exist_ok=True)
    tuned.path().write_bytes(data)
    try:
        outcome = tuned.saved.__wrapped__()
    except ValueError as error:
        outcome = str(error)
    assert isinstance(outcome, dict) or "tuning.json" in outcome


@fuzz
@given(st.lists(st.sampled_from(["1", ",", "000", " ", "times", "\u0663", "9" * 5000])))
def test_counts_in_a_prompt(words):
    assert runaway.length_asked_for([], "".join(words), token=0) >= 0
