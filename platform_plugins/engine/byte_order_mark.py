"""Lets a config.json that was saved with a byte-order mark load like a clean one.

Windows editors add the mark to a config that was edited by hand, and Transformers then
calls the file "not a valid JSON file". Neither it nor vLLM has a hook for reading one.
Delete this when both read these files as bytes, or as utf-8-sig.
"""

import codecs
import json
from functools import cache
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from vllm.transformers_utils.repo_utils import get_hf_file_bytes


def accept_byte_order_marks() -> None:
    stock = PreTrainedConfig._dict_from_json_file

    def read(cls: Any, json_file: str | Path) -> Any:
        data = Path(json_file).read_bytes()
        if not data.startswith(codecs.BOM_UTF8):
            return stock(json_file)
        _replace_vllms_reader()
        return cls._decode_special_floats(json.loads(data))

    PreTrainedConfig._dict_from_json_file = classmethod(read)


@cache
def _replace_vllms_reader() -> None:
    from vllm.triton_utils.dispatcher import register_kernels

    def read(file_name: str, model: str | Path, revision: str | None = "main") -> Any:
        data = get_hf_file_bytes(file_name, model, revision)
        return None if data is None else json.loads(data)

    # This also reaches the modules that imported the function by name.
    register_kernels({"vllm.transformers_utils.repo_utils.get_hf_file_to_dict": read})
