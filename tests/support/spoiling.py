"""A device that puts wrong but finite values in one request's cache, as its id asks.

With `spoil.random.8` in its id, its blocks turn to noise after 8 output tokens.
"""

import re
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from tests.support.probe import Probe

_ORDER = re.compile(r"spoil\.([a-z]+)\.(\d+)")
_victims, _donated, _computed = {}, {}, Counter()
_device = {"wrong_past": None}


class SpoilingDevice(Probe):
    def probe_go_wrong(self, past):
        """For every request that decodes past that many tokens, the audit's too."""
        _device["wrong_past"] = past

    def probe_computed_tokens(self):
        """Since the last call."""
        counts = dict(_computed)
        _computed.clear()
        return counts


class _Victim:
    def __init__(self, request, kind, after):
        self.kind, self.at = kind, len(request.prompt_token_ids) + after
        self.blocks = [list(group) for group in request.block_ids]

    def spoil(self, runner):
        layers = runner.compilation_config.static_forward_context
        groups = runner.kv_cache_config.kv_cache_groups
        for group, blocks in zip(groups, self.blocks, strict=True):
            blocks = [block for block in blocks if block]
            for name in group.layer_names:
                if not hasattr(layers[name], "mamba_type"):
                    for plane in tree_leaves(layers[name].kv_cache):
                        self._spoil_keys(name, plane, blocks)
                elif self.kind == "state":
                    state = layers[name].kv_cache[1]
                    state[blocks] = _noise(state[blocks])

    def _spoil_keys(self, layer, cache, blocks):
        if self.kind == "random":
            cache[blocks] = _noise(cache[blocks])
        elif self.kind == "block":
            cache[blocks[:1]] = _noise(cache[blocks[:1]])
        elif self.kind == "zero":
            cache[blocks] = 0
        elif self.kind == "heads":
            cache[blocks] = cache[blocks].roll(1, dims=1)
        elif self.kind == "donor":
            _donated[layer] = cache[blocks].clone()
        elif self.kind == "fluent":  # another request's
            cache[blocks] = _donated[layer][: len(blocks)]


def _noise(values):
    on_host = values.cpu().float()
    return (
        (torch.randn_like(on_host) * on_host.std()).to(values.dtype).to(values.device)
    )


@torch.inference_mode()
def _execute_model(
    self, scheduler_output, *args, execute=GPUModelRunner.execute_model, **kwargs
):
    step = scheduler_output
    for request in step.scheduled_new_reqs:
        if order := _ORDER.search(request.req_id):
            _victims[request.req_id] = _Victim(request, order[1], int(order[2]))
        elif (past := _device["wrong_past"]) is not None:
            after = max(0, past - len(request.prompt_token_ids))
            _victims[request.req_id] = _Victim(request, "random", after)
    for name, count in step.num_scheduled_tokens.items():
        _computed["audit" if name.startswith("audit-") else "clients"] += count
    running = step.scheduled_cached_reqs
    for index, name in enumerate(running.req_ids):
        if victim := _victims.get(name):
            if running.num_computed_tokens[index] >= victim.at:
                _victims.pop(name).spoil(self)
            for blocks, new in zip(
                victim.blocks, running.new_block_ids[index] or (), strict=False
            ):
                blocks += new
    return execute(self, step, *args, **kwargs)


GPUModelRunner.execute_model = _execute_model
