"""Which names are GGUF models, and which file each one means."""

import pytest

from platform_plugins.quantization.gguf.reference import is_gguf, locate

pytestmark = pytest.mark.serverless


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("models/absent.gguf", True),
        ("owner/name:Q4_K_M", True),
        ("owner/name:ud-iq2_xxs", True),
        ("owner/name:BF16", True),
        ("owner/name:folder/file.gguf", True),
        ("owner/name-GGUF", False),
        ("owner/name:main", False),
        ("s3://bucket/Q4_0", False),
        ("", False),
    ],
)
def test_names(name, expected):
    assert is_gguf(name) == expected


def test_a_file_is_known_by_its_signature(tmp_path):
    (tmp_path / "sha256-0123").write_bytes(b"GGUF")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "folder.gguf").mkdir()
    assert [p.name for p in tmp_path.iterdir() if is_gguf(str(p))] == ["sha256-0123"]


def test_a_tag_picks_one_model_in_a_folder(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    parts = [f"Q8_0/m-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
    names = ["m.q4_k_m.gguf", "m-F16.gguf", "m-BF16.gguf", "mmproj-F16.gguf", *parts]
    for name in [*names, "a-Q2_K.gguf", "b-Q2_K.gguf"]:
        (tmp_path / name).touch()
    for tag, name in {
        "Q4_K_M": "m.q4_k_m.gguf",
        "F16": "m-F16.gguf",
        "Q8_0": parts[0],
        parts[1]: parts[0],
        "b-Q2_K.gguf": "b-Q2_K.gguf",
    }.items():
        assert locate(f"{tmp_path}:{tag}") == tmp_path / name
    with pytest.raises(FileNotFoundError, match=r"matches a-Q2_K\.gguf, b-Q2_K\.gguf"):
        locate(f"{tmp_path}:Q2_K")
    with pytest.raises(FileNotFoundError, match="matches no file"):
        locate(f"{tmp_path}:Q4_K")
    with pytest.raises(FileNotFoundError, match="There is no file"):
        locate(str(tmp_path / "absent.gguf"))
