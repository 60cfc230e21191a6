"""Checks a model's folder before any weights are loaded."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase
from vllm.engine.arg_utils import EngineArgs
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.argparse_utils import FlexibleArgumentParser

from platform_plugins import reliance
from platform_plugins.folders import pooling, vocabulary
from platform_plugins.folders.turns import TurnEnd, unlisted_turn_end
from platform_plugins.guards.base import SetupPart
from platform_plugins.guards.preflight.findings import harmless, refuse_or_warn
from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, patch
from platform_plugins.options import options_of
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.keys import refused_settings

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = get_logger(__name__)

_NOTES = "platform_plugins_folder_notes"


@dataclass
class FolderNotes:
    """They reach the engine with its config, as the options do."""

    num_findings: int = 0
    turn_end: TurnEnd | None = None
    tokenizer_refusal: str | None = None
    """It waits for an engine, since a program may build a config and read no text."""

    def check_tokenizer(self) -> None:
        if self.tokenizer_refusal:
            raise CheckpointError(self.tokenizer_refusal)


def notes_of(config: VllmConfig) -> FolderNotes:
    return vars(config.device_config).setdefault(_NOTES, FolderNotes())


class PreflightSetup(SetupPart):
    _chat_template: str | None = None
    """From `vllm serve --chat-template`, which no engine is told of."""

    def install(self) -> None:
        if reliance.broken("preflight/setup"):
            return

        @patch(FlexibleArgumentParser, "parse_args")
        def note_chat_template(stock: Stock, *args: Any, **kwargs: Any) -> Any:
            flags = stock(*args, **kwargs)
            # vLLM parses an empty command line too, to learn its defaults.
            if template := getattr(flags, "chat_template", None):
                self._chat_template = template
            return flags

        @patch(EngineArgs, "create_model_config")
        def know_an_adapter(stock: Stock, args: EngineArgs) -> Any:
            try:
                return stock(args)
            except ValueError as error:
                if not _is_only_an_adapter(Path(args.model)):
                    raise
                raise CheckpointError(
                    f"{args.model} is a LoRA adapter, with no config.json. Serve its "
                    "base model, with --enable-lora --lora-modules NAME=FOLDER."
                ) from error

        @patch(EngineArgs, "create_engine_config")
        def refuse_before_loading(stock: Stock, *args: Any, **kwargs: Any) -> Any:
            config = stock(*args, **kwargs)
            if notes := getattr(config.device_config, _NOTES, None):
                notes.check_tokenizer()
            return config

    def check_config(self, config: VllmConfig) -> None:
        options, model = options_of(config), config.model_config
        if not options.runs("preflight") or config.load_config.load_format == "dummy":
            return
        faults: list[str] = []
        with harmless():
            faults += refused_settings(model)
        with harmless():
            faults += [] if reliance.broken("pooling") else pooling.faults(model)
        for fault in faults:
            refuse_or_warn(options, fault)
        notes_of(config).num_findings += len(faults)
        try:
            with harmless():
                self._check_tokenizer(config)
        except CheckpointError as refusal:
            notes_of(config).tokenizer_refusal = str(refusal)

    def _check_tokenizer(self, config: VllmConfig) -> None:
        model = config.model_config
        tokenizer = _load_tokenizer(model)
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            return  # it has none, or one with rules of its own
        if fault := vocabulary.why_empty(tokenizer, model.tokenizer):
            refuse_or_warn(options_of(config), fault)
            notes_of(config).num_findings += 1
        elif model.runner_type == "generate":
            self._check_turn_end(config, tokenizer)

    def _check_turn_end(self, config: VllmConfig, tokenizer: Any) -> None:
        from jinja2 import TemplateError

        model = config.model_config
        if (template := self._template(model, tokenizer)) is None:
            return
        listed = model.try_get_generation_config().get("eos_token_id")
        stops = listed if isinstance(listed, list) else [listed]
        try:
            end = unlisted_turn_end(
                tokenizer, template, [*stops, tokenizer.eos_token_id]
            )
        except (TemplateError, TypeError) as error:
            logger.info("The chat template's end of turn is not checked: %s", error)
            return
        if end is None:
            return
        is_enforcing = options_of(config).enforcing
        logger.warning(
            "The chat template ends a turn with %s (%d), which no eos_token_id names. "
            "Preflight %s chats there.",
            *(end.text, end.token, "stops" if is_enforcing else "would stop"),
        )
        notes_of(config).num_findings += 1
        notes_of(config).turn_end = end if is_enforcing else None

    def _template(self, model: ModelConfig, tokenizer: Any) -> str | None:
        from vllm.renderers.hf import load_chat_template, resolve_chat_template

        given = load_chat_template(self._chat_template)
        if given or model.is_multimodal_model:  # whose processor may hold it
            return resolve_chat_template(tokenizer, given, None, model_config=model)
        templates = tokenizer.chat_template
        return templates.get("default") if isinstance(templates, dict) else templates


def _is_only_an_adapter(folder: Path) -> bool:
    has_config = (folder / "config.json").exists()
    return (folder / "adapter_config.json").exists() and not has_config


def _load_tokenizer(model: ModelConfig) -> Any:
    """vLLM keeps it for its own use."""
    try:
        return cached_tokenizer_from_config(model)
    except Exception as error:
        folder = Path(model.tokenizer)
        if folder.is_dir() and (cause := vocabulary.why_unreadable(folder)):
            raise CheckpointError(f"Cannot load the tokenizer: {cause}.") from error
        raise
