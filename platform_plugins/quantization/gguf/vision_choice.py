"""Which mmproj serves with a model, if any.

One that the user names must fit. One that is only found must also be the model's own,
and nothing about it may stop the model from serving text.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from gguf import Keys
from transformers import CONFIG_MAPPING

from platform_plugins.log import get_logger
from platform_plugins.options import OptionError, read_options
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf.file import GgufFile, naming
from platform_plugins.quantization.gguf.hyperparameters import Config
from platform_plugins.quantization.gguf.model_config import model_config
from platform_plugins.quantization.gguf.reference import (
    is_gguf,
    is_mmproj,
    locate,
    source_of,
)
from platform_plugins.quantization.gguf.vision import MODELS, multimodal_files
from platform_plugins.quantization.gguf.weights import first_unfit_tensor

logger = get_logger(__name__)

_NAME = Keys.General.NAME
# The encoders are trained in bfloat16, so float32 is only larger.
_PRECISIONS = ("bf16", "f16", "f32")
# It is float32 in every precision of one mmproj.
_FINGERPRINT = "mm.2.bias"


def choose_mmproj(args: Any, model: str, file: GgufFile) -> GgufFile | None:
    """`args` is vLLM's `EngineArgs`, and `model` the name that `file` was given by."""
    named = read_options(args.additional_config).mmproj
    if args.language_model_only:
        return None
    if named is None and file.metadata.architecture not in MODELS:
        return None
    with naming(file.path):
        text = model_config(file)
    if named is not None:
        if conflict := _conflict(args, text):
            raise OptionError(f"--mmproj cannot be used with {conflict}.")
        return _open_named(args, named, model, file, text)
    if conflict := _conflict(args, text) or _risk(args):
        logger.info("With %s, no mmproj is looked for: it serves text only.", conflict)
        return None
    try:
        for paths in _candidates(args, model, file.path):
            if fitting := [m for p in paths if (m := _open_found(p, file, text))]:
                return _the_one(fitting)
    except OSError as error:
        logger.warning("The search for an mmproj failed: %s", error)
    logger.info("No mmproj fits, so %s serves text only. --mmproj names one.", model)
    return None


def _conflict(args: Any, text: Config) -> str | None:
    if args.skip_tokenizer_init:
        return "--skip-tokenizer-init"
    if args.hf_config_path:
        return "--hf-config-path"
    if not callable(args.hf_overrides):
        # vLLM would set these on the outer config, where nothing reads them.
        for key in args.hf_overrides or ():
            if key in text or hasattr(CONFIG_MAPPING[text["model_type"]], key):
                return f'--hf-overrides that has "{key}" outside "text_config"'
    return None


def _risk(args: Any) -> str | None:
    """An option that suits the text model, and may not suit the multimodal one."""
    flags = {
        "a function for hf_overrides": callable(args.hf_overrides),
        "--enable-lora": args.enable_lora,  # the modules have other names
        "--speculative-config": args.speculative_config,
        "--tokenizer": args.tokenizer and not _has_image_token(args),
        "--runner pooling": args.runner == "pooling",
        "--convert": args.convert not in ("auto", "none"),
        "--model-impl": args.model_impl not in ("auto", "vllm"),
    }
    return next((flag for flag, is_given in flags.items() if is_given), None)


def _has_image_token(args: Any) -> bool:
    from vllm.tokenizers import get_tokenizer

    tokenizer = get_tokenizer(
        args.tokenizer,
        tokenizer_mode=args.tokenizer_mode,
        trust_remote_code=args.trust_remote_code,
        revision=args.tokenizer_revision,
    )
    return "<|image_pad|>" in tokenizer.get_vocab()


def _open_named(
    args: Any, name: str, model: str, file: GgufFile, text: Config
) -> GgufFile:
    if not is_gguf(name):
        raise OptionError(
            f"--mmproj {name} is not a GGUF file. Give a path, or owner/name:file.gguf "
            "for one on the Hugging Face Hub."
        )
    revision = args.revision if source_of(name) == source_of(model) else None
    path = locate(name, revision, args.hf_token, args.download_dir, mmproj=True)
    mmproj = GgufFile(path)
    multimodal_files(file, mmproj, text)
    if not _has_same_name(file, mmproj):
        logger.warning(
            "%s was made for %r, and the model is %r. It is used, as --mmproj asks.",
            path,
            mmproj.metadata.get(_NAME),
            file.metadata.get(_NAME),
        )
    return mmproj


def _open_found(path: Path, file: GgufFile, text: Config) -> GgufFile | None:
    try:
        mmproj = GgufFile(path)
        multimodal_files(file, mmproj, text)
        with naming(path):
            # Models of one width have encoders of one shape, and only this differs.
            if not _has_same_name(file, mmproj):
                raise mmproj.metadata.refusal(
                    _NAME,
                    f"the model's, {file.metadata.get(_NAME)!r}, unless --mmproj "
                    "names the file",
                )
    except (CheckpointError, OSError) as error:
        logger.warning("%s is left out. %s", path.name, error)
        return None
    return mmproj


def _has_same_name(file: GgufFile, mmproj: GgufFile) -> bool:
    """The converter writes "Qwen3.5 9B", and some publishers "Qwen3.5-9B"."""
    ours, theirs = (
        re.sub(r"[-_\s]", "", str(each.metadata.get(_NAME) or "")).casefold()
        for each in (file, mmproj)
    )
    return ours == theirs != ""


def _the_one(fitting: list[GgufFile]) -> GgufFile | None:
    if len({each.read(_FINGERPRINT).numpy().tobytes() for each in fitting}) > 1:
        logger.warning(
            "%s are left out: they have the model's name, but different weights. "
            "Choose one with --mmproj.",
            ", ".join(each.path.name for each in fitting),
        )
        return None
    for mmproj in fitting:
        # Preflight would find it too, and refuse the whole model.
        if (fault := first_unfit_tensor(mmproj, torch.float16)) is None:
            return mmproj
        logger.warning("%s is left out: %s.", mmproj.path.name, fault)
    return None


def _candidates(args: Any, model: str, path: Path) -> Iterator[list[Path]]:
    """Those that are here already, then the Hub's, downloaded one at a time."""
    source = source_of(model)
    is_remote = source is not None and not os.path.isdir(source)
    root = Path(source).absolute() if source else path.parent
    if is_remote:  # a repository may keep each precision in a folder
        root = next(p for p in path.parents if p.parent.name == "snapshots")
    folders = {root, path.parent}
    here = [p for folder in folders for p in folder.glob("*") if is_mmproj(p)]
    yield sorted((p for p in here if p.is_file()), key=_preference)
    if source and is_remote:
        yield from ([p] for p in _download(args, source, root, folders))


def _download(
    args: Any, repository: str, snapshot: Path, folders: set[Path]
) -> Iterator[Path]:
    from huggingface_hub import constants, hf_hub_download, list_repo_files

    if constants.HF_HUB_OFFLINE:
        return
    options = {"revision": snapshot.name, "token": args.hf_token}
    try:
        paths = [snapshot / name for name in list_repo_files(repository, **options)]
        for path in sorted(filter(is_mmproj, paths), key=_preference):
            if path.parent in folders and not path.exists():
                name = path.relative_to(snapshot).as_posix()
                cache = args.download_dir
                yield Path(
                    hf_hub_download(repository, name, cache_dir=cache, **options)
                )
    except Exception as error:  # its HTTP clients' errors have no other common base
        raise OSError(f"{repository} cannot be read: {error}") from error


def _preference(path: Path) -> tuple[int, str]:
    name = path.name.lower().replace("fp", "f")
    ranks = (rank for rank, label in enumerate(_PRECISIONS) if label in name)
    return next(ranks, len(_PRECISIONS)), str(path)
