"""Copies of a checkpoint with other tensors or another config."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file


def rewritten(source, folder, edit=None, **config):
    """`edit` changes the dictionary of tensors. A field that is None is removed."""
    shutil.copytree(source, folder)
    tensors = {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()}
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    fields = json.loads((folder / "config.json").read_text()) | config
    fields = {k: v for k, v in fields.items() if v is not None or k not in config}
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def without(part):
    def edit(tensors):
        dropped = [name for name in tensors if part in name]
        assert dropped
        for name in dropped:
            del tensors[name]

    return edit


def to_fp8(part, scale):
    def edit(tensors):
        for name in [n for n in tensors if part in n and n.endswith("_proj.weight")]:
            size = tensors[name].float().abs().max() / 448
            tensors[name] = (tensors[name].float() / size).to(torch.float8_e4m3fn)
            tensors[name.replace("weight", scale)] = size.reshape(1)

    return edit
