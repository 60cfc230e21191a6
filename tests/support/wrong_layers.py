"""Kernels and loaders that are wrong alike in prefill and in decoding, so that a model
still agrees with itself. `WRONG` names the fault from the start."""

import os
import re
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from platform_plugins.kernel_choice import choice_of
from tests.support.probe import Probe

_planted = ExitStack()


class WrongLayers(Probe):
    def probe_plant(self, fault):
        """In place of the last one."""
        _planted.close()
        if fault:
            FAULTS[fault](self.model_runner.model)

    def probe_reset_peak_memory(self):
        """Returns the resident bytes now, and their peak since the last call."""
        status = Path("/proc/self/status").read_text()
        Path("/proc/self/clear_refs").write_text("5")
        sizes = (re.search(rf"{n}:\s*(\d+)", status) for n in ("VmRSS", "VmHWM"))
        return [1024 * int(size[1]) for size in sizes]


def _wrap(owner, method, wrong):
    stock = getattr(owner, method)
    _planted.enter_context(
        mock.patch.object(owner, method, lambda *a, **kw: wrong(stock, *a, **kw))
    )


def _overwrite(tensor, values):
    _planted.callback(tensor.copy_, tensor.clone())
    tensor.copy_(values)


def _wrap_matmul(linear, wrong):
    """Layers can share their method."""

    def apply(stock, layer, x, *args, **kwargs):
        def multiply(x):
            return stock(layer, x, *args, **kwargs)

        return wrong(multiply, x) if layer is linear else multiply(x)

    _wrap(linear.quant_method, "apply", apply)


def _without_outliers(multiply, x):
    wide = x.float()
    is_outlier = wide.abs() > 3 * wide.std(dim=-1, keepdim=True)
    return multiply(x.masked_fill(is_outlier, 0))


def outliers(model):
    _wrap_matmul(model.model.layers[1].mlp.down_proj, _without_outliers)


def outliers_in_native(model):
    for layer in model.model.layers:
        if choice_of(layer.mlp.down_proj).kernel == "native_dense":
            _wrap_matmul(layer.mlp.down_proj, _without_outliers)


def scale(model):
    projection = model.model.layers[1].self_attn.o_proj
    _wrap_matmul(projection, lambda multiply, x: multiply(x) * 1.02)


def gate_and_up(model):
    def swapped(multiply, x):
        return torch.cat(multiply(x).chunk(2, dim=-1)[::-1], dim=-1)

    for layer in model.model.layers:
        _wrap_matmul(layer.mlp.gate_up_proj, swapped)


def rope_base(model):
    if rope := getattr(model.model, "rotary_emb", None):  # in Transformers' code
        exponents = torch.arange(len(rope.inv_freq)) / len(rope.inv_freq)
        _overwrite(rope.inv_freq, rope.inv_freq / 10**exponents)
        return
    rope = model.model.layers[0].self_attn.rotary_emb
    with mock.patch.object(rope, "base", rope.base * 10):
        _overwrite(rope.cos_sin_cache, rope._compute_cos_sin_cache())


def large_cache(model):
    """Its offsets wrap round, so it reads other blocks than were written."""

    def attend(stock, *args, **kwargs):
        if (step := args[5]) is None:
            return stock(*args, **kwargs)
        table = step.block_table
        right = table.clone()
        table %= len(args[4]) // 2
        try:
            return stock(*args, **kwargs)
        finally:
            table.copy_(right)

    for layer in model.model.layers:
        _wrap(layer.self_attn.attn.impl, "forward", attend)


def norm(model):
    weight = model.model.layers[1].post_attention_layernorm.weight.data
    _overwrite(weight, weight.roll(1))


def head(model):
    def shifted(stock, *args, **kwargs):
        return stock(*args, **kwargs).roll(1, dims=-1)

    _wrap(model.lm_head.quant_method, "apply", shifted)


def embedding(model):
    weight = model.model.embed_tokens.weight.data
    _overwrite(weight, weight.roll(1, dims=0))


def _zero_points(name, tensor):
    """Each of a word's eight is one too low."""
    return tensor - 0x11111111 if name.endswith(".1.mlp.up_proj.qzeros") else tensor


def _expert(name, tensor):
    return (
        tensor.flip(0) if name.endswith(".1.mlp.experts.2.up_proj.weight") else tensor
    )


FAULTS = {
    fault.__name__: fault
    for fault in (
        *(outliers, outliers_in_native, scale, gate_and_up, rope_base, large_cache),
        *(norm, head, embedding),
    )
}
_MISREADINGS = {"zero_points": _zero_points, "expert": _expert}


def _load_model(self, *args, load=GPUModelRunner.load_model, **kwargs):
    fault = os.environ.get("WRONG")

    def misread(stock, *args, **kwargs):
        for name, tensor in stock(*args, **kwargs):
            yield name, _MISREADINGS[fault](name, tensor)

    if fault in _MISREADINGS:
        _wrap(DefaultModelLoader, "get_all_weights", misread)
    load(self, *args, **kwargs)
    if fault in FAULTS:
        FAULTS[fault](self.model)


GPUModelRunner.load_model = _load_model
