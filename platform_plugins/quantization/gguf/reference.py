"""Recognising a GGUF model by its name, and finding the file.

Every model's name passes through here, so this imports nothing slow.
"""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

MAGIC = b"GGUF"
SPLIT_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-\d{5}\.gguf")
# owner/name:Q4_K_M, owner/name:UD-IQ2_XXS or owner/name:file.gguf
_TAGGED = re.compile(
    r"(?P<source>[^:]+):(?P<tag>(\w+-)*([IT]?Q\d|B?F(16|32)|MXFP4)\w*|[^:]+\.gguf)",
    re.IGNORECASE,
)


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
    source, patterns = tagged["source"], _patterns(tagged["tag"])
    is_file_name = tagged["tag"].endswith(".gguf")
    if mmproj and not is_file_name:
        patterns = [
            form
            for pattern in patterns
            for form in (f"*mmproj{pattern}", pattern.replace(".gguf", "?mmproj.gguf"))
        ]
    if not os.path.isdir(source):
        from huggingface_hub import snapshot_download

        source = snapshot_download(
            source,
            revision=revision,
            token=token,
            cache_dir=download_dir,
            allow_patterns=patterns,
            ignore_patterns=None if mmproj or is_file_name else "*mmproj*",
        )
    folder = Path(source).absolute()
    found = [
        path
        for path in sorted(folder.rglob("*.gguf"))
        if any(fnmatchcase(path.relative_to(folder).as_posix(), p) for p in patterns)
        and (is_file_name or is_mmproj(path) == mmproj)
    ]
    models = {(p.parent, SPLIT_NAME.sub(r"\g<stem>.gguf", p.name)) for p in found}
    if len(models) != 1:
        names = ", ".join(path.name for path in found) or "no file"
        raise FileNotFoundError(
            f"{model} matches {names}. Name one, as in {tagged['source']}:file.gguf."
        )
    return found[0]


def _patterns(tag: str) -> list[str]:
    if part := SPLIT_NAME.fullmatch(tag):
        return [f"{part['stem']}-?????-of-?????.gguf"]
    if tag.endswith(".gguf"):
        return [tag]
    either_case = re.sub("[A-Z]", lambda m: f"[{m[0]}{m[0].lower()}]", tag.upper())
    return [
        f"{start}{either_case}{end}.gguf"
        for start in ("", "*[-._/]")
        for end in ("", "-?????-of-?????")
    ]
