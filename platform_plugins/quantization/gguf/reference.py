"""Recognising a GGUF model by its name, and finding the file.

Every model's name passes through here, so this imports nothing slow.
"""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from platform_plugins.log import get_logger

logger = get_logger(__name__)

MAGIC = b"GGUF"
SPLIT_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-\d{5}\.gguf")
# owner/name:Q4_K_M, owner/name:UD-IQ2_XXS or owner/name:file.gguf
_TAGGED = re.compile(
    r"(?P<source>[^:]+):"
    r"(?P<tag>(\w+-)*([IT]?Q\d|B?FP?(16|32)|(MX|NV)FP4)\w*|[^:]+\.gguf)",
    re.IGNORECASE,
)
# Files that go with a model, and carry its tags: drafts and importance matrices.
_COMPANION = re.compile(r"(^|[-._/])(mtp|dflash|eagle3|dspark)[-/]|imatrix")


def is_gguf(model: str) -> bool:
    if os.path.isfile(model):
        with open(model, "rb") as file:  # Ollama's files have no extension
            return file.read(len(MAGIC)) == MAGIC or model.lower().endswith(".gguf")
    if os.path.isdir(model):
        return False
    return model.lower().endswith(".gguf") or bool(_TAGGED.fullmatch(model))


def is_mmproj(path: Path) -> bool:
    """By its name: a vision encoder, which has the same tags as its model."""
    return "mmproj" in path.name.lower() and path.suffix.lower() == ".gguf"


def source_of(model: str) -> str | None:
    """The repository or folder in a name like owner/name:Q4_K_M."""
    tagged = None if os.path.isfile(model) else _TAGGED.fullmatch(model)
    return tagged["source"] if tagged else None


def locate(
    model: str,
    revision: str | None = None,
    token: bool | str | None = None,
    download_dir: str | None = None,
    mmproj: bool = False,
) -> Path:
    """The file that `model` names, downloaded if need be.

    `mmproj` says whether a tag such as F16 means the vision encoder or the model.
    """
    if os.path.isfile(model):
        # Not resolved: in the hub's cache, only the links have the parts' names.
        return Path(model).absolute()
    tagged = _TAGGED.fullmatch(model)
    if tagged is None:
        raise FileNotFoundError(
            f"There is no file {model}. For one on the Hugging Face Hub, write "
            "owner/name:Q4_K_M or owner/name:file.gguf."
        )
    source, tag = tagged["source"], tagged["tag"]
    if os.path.isdir(source):
        folder = Path(source).absolute()
        return folder / _choose(_files_in(folder), source, tag, mmproj)[0]
    from huggingface_hub import snapshot_download

    options: dict[str, Any] = {"revision": revision, "token": token}
    names = _choose(_hub_files(source, download_dir, options), source, tag, mmproj)
    patterns = [glob.escape(name) for name in names]
    snapshot = snapshot_download(
        source, cache_dir=download_dir, allow_patterns=patterns, **options
    )
    return Path(snapshot, names[0]).absolute()


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]


def _hub_files(
    repository: str, cache: str | None, options: dict[str, Any]
) -> list[str]:
    from huggingface_hub import constants, list_repo_files, snapshot_download

    try:
        if not constants.HF_HUB_OFFLINE:
            return list_repo_files(repository, **options)
    except Exception as error:  # noqa: BLE001 - its HTTP clients' share no other base
        logger.warning(
            "%s cannot be listed, so its cache is used: %s", repository, error
        )
    # With no pattern to match, it gives the cached snapshot, however incomplete.
    cached = snapshot_download(
        repository, cache_dir=cache, allow_patterns=[], **options
    )
    return _files_in(Path(cached))


def _choose(files: list[str], source: str, tag: str, mmproj: bool) -> list[str]:
    """The parts of the one model that `tag` means."""
    models = defaultdict(list)
    for name in sorted(files):
        models[_whole(name)].append(name)
    if tag.endswith(".gguf"):
        found = [name for name in models if fnmatchcase(name, _whole(tag))]
    else:
        found = _tagged(models, tag, mmproj)
    if len(found) != 1:
        names = ", ".join(models[name][0] for name in found) or "no file"
        raise FileNotFoundError(
            f"{source}:{tag} matches {names}. Name one, as in {source}:file.gguf."
        )
    return models[found[0]]


def _whole(name: str) -> str:
    return SPLIT_NAME.sub(r"\g<stem>.gguf", name)


def _tagged(names: Iterable[str], tag: str, mmproj: bool) -> list[str]:
    """Of several, the plainest: model-Q4_K_M before model-UD-Q4_K_M or a draft's."""
    spelling = re.sub(r"(?i)^fp?(?=16|32)", "fp?", re.escape(tag))
    pattern = re.compile(rf"(?i)(.*[-._/]|){spelling}(.mmproj)?\.gguf")
    stems = {
        name: found[1].rpartition("/")[2].lower()
        for name in names
        if (found := pattern.fullmatch(name)) and is_mmproj(Path(name)) == mmproj
    }
    models = [name for name in stems if not _COMPANION.search(name)] or list(stems)
    plainest = [
        name
        for name in models
        if all(stems[other].startswith(stems[name][:-1]) for other in models)
        and len(stems[name]) == min(len(stems[other]) for other in models)
    ]
    return plainest or models
