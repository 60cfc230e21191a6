"""Model folders and files as people really have them."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.support.machines import SMALL
from tests.support.server import startup_error

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:5e5e\nsize 2575800\n"
_PUBLISHED = ["*.json", "model.safetensors", "vocab.txt", "merges.txt"]


def copy_of(model, folder, without=()):
    """Of a local or a published model."""
    from huggingface_hub import snapshot_download

    source = Path(model)
    if not source.is_dir():
        skipped = ["onnx/*", "openvino/*", "*_results.json", "trainer_state.json"]
        source = snapshot_download(
            model, allow_patterns=_PUBLISHED, ignore_patterns=skipped
        )
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns(*without))


def edit_json(file, **fields):
    """A field that is None is removed."""
    content = json.loads(file.read_text()) | fields
    kept = {k: v for k, v in content.items() if v is not None or k not in fields}
    file.write_text(json.dumps(kept))


def shard(folder, count):
    tensors = load_file(folder / "model.safetensors")
    files = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    places = {
        n: files[i * count // len(tensors)] for i, n in enumerate(sorted(tensors))
    }
    for file in files:
        own = {name: tensors[name] for name in places if places[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "model.safetensors").unlink()
    return [folder / file for file in files]


def zero_bytes(file, start, length=None):
    """To the file's end, with no length."""
    length = length or file.stat().st_size - start
    with file.open("r+b") as opened:
        opened.seek(start)
        opened.write(bytes(length))


def last_line(model, *flags, card=None, **options):
    """Of the log of a server that must refuse to start."""
    sizes = () if card else SMALL
    return startup_error(model, *sizes, *flags, card=card, **options).splitlines()[-1]
