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


REPOSITORY = [
    "README.md",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q2_K_XL.gguf",
    "mtp-m-Q4_K_M.gguf",
    "MTP/m-mtp-Q8_0.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "m-fp16.gguf",
    "m-BF16.gguf",
    "mmproj-F16.gguf",
    "m-NVFP4.gguf",
    "a-Q3_K.gguf",
    "b-Q3_K.gguf",
]


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """What has been asked of a Hub that holds REPOSITORY."""
    import huggingface_hub as hub

    asked = []

    def download(repository, allow_patterns, **_):
        asked.extend(
            hub.utils.filter_repo_objects(REPOSITORY, allow_patterns=allow_patterns)
        )
        return str(tmp_path)

    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: REPOSITORY)
    monkeypatch.setattr(hub, "snapshot_download", download)
    return asked


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("ud-q4_k_m", ["m-UD-Q4_K_M.gguf"]),
        ("Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        ("Q8_0", REPOSITORY[6:8]),
        ("fp16", ["m-fp16.gguf"]),
        ("F16", ["m-fp16.gguf"]),
        ("bf16", ["m-BF16.gguf"]),
        ("NVFP4", ["m-NVFP4.gguf"]),
    ],
)
def test_only_the_chosen_model_is_downloaded(downloads, tmp_path, tag, names):
    assert is_gguf(f"owner/name:{tag}")
    assert locate(f"owner/name:{tag}") == tmp_path / names[0]
    assert downloads == names


def test_a_tag_that_means_two_models_downloads_neither(downloads):
    with pytest.raises(FileNotFoundError, match=r"matches a-Q3_K\.gguf, b-Q3_K\.gguf"):
        locate("owner/name:Q3_K")
    assert not downloads
