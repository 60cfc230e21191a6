"""Reads JSON with a byte-order mark, as Windows saves it, and YAML's booleans."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml  # type: ignore[import-untyped]
from transformers import GenerationConfig, PreTrainedConfig
from vllm.transformers_utils import repo_utils
from vllm.utils.argparse_utils import FlexibleArgumentParser

from platform_plugins.folders.rope import join_blocks
from platform_plugins.mixing import Stock, patch
from platform_plugins.options import Options
from platform_plugins.refusals import refuse


def read_as_users_save_them() -> None:
    decode = PreTrainedConfig._decode_special_floats

    def read_config(path: str | Path) -> Any:
        fields = decode(_read(path))
        if isinstance(fields, dict):
            join_blocks(fields, str(path))
        return fields

    PreTrainedConfig._dict_from_json_file = staticmethod(read_config)
    GenerationConfig._dict_from_json_file = staticmethod(_read)
    repo_utils.json = SimpleNamespace(load=lambda file: _read(file.name))

    @patch(FlexibleArgumentParser, "load_config_file")
    def keep_our_switches(
        stock: Stock, self: FlexibleArgumentParser, file_path: str
    ) -> list[str]:
        flags = stock(self, file_path)
        for key, value in yaml.safe_load(Path(file_path).read_bytes()).items():
            if key == "guards" and value is True:
                flags.insert(flags.index("--guards") + 1, "on")
            elif key == "guards" and value is False:
                flags += ["--guards", "off"]
            elif value is False and key.replace("-", "_") in Options.model_fields:
                flags.append("--no-" + key.replace("_", "-"))
        return flags


def _read(path: str | Path) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        # vLLM goes on without some files if it gets the parser's own error.
        refuse(ValueError(f"{path} is not a valid JSON file: {error}"))
        raise
