"""Reads a model's JSON files as bytes, so that a byte-order mark does no harm.

Windows editors add one. Transformers and vLLM open these files as text, have no hook
for it, and go on without a generation_config.json that they cannot read.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig
from vllm.transformers_utils import repo_utils


def accept_byte_order_marks() -> None:
    decode = PreTrainedConfig._decode_special_floats
    PreTrainedConfig._dict_from_json_file = staticmethod(lambda p: decode(_read(p)))
    GenerationConfig._dict_from_json_file = staticmethod(_read)
    repo_utils.json = SimpleNamespace(load=lambda file: _read(file.name))


def _read(path: str | Path) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a valid JSON file: {error}") from None
