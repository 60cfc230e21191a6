"""Devices whose output is finite and wrong. `WRONG` names the fault from the start."""

import os
import time

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from platform_plugins.guards.audit import scheduler as audit
from tests.support.probe import Probe

# Or each test of a device that comes right would wait half a minute.
audit._SECONDS_BETWEEN_EXAMINATIONS = 3.0
_active = {os.environ.get("WRONG")}
# In the tiny Llama, the first's gap is a little over the limit, and the other's under.
_SLIGHTLY = {"NATIVE_PAGED": 0.7, "TORCH_PAGED": 0.8}


class WrongDevice(Probe):
    def probe_go_wrong(self, fault):
        _active.clear()
        _active.add(fault)

    def probe_come_right(self, engine):
        if self.parallel_config.data_parallel_index == engine:
            _active.clear()

    def probe_overwrite_blocks(self):
        """Every block in use gets the values of one. A shuffle could change nothing,
        since the audit leaves copies of a prompt."""
        # All of it, since start-up has the first requests take the last blocks.
        for cache in (layer.kv_cache for layer in self._attention_layers()):
            used = cache.flatten(1).ne(0).any(dim=1).nonzero()[:, 0]
            cache[used] = cache[used[0]].clone()


def _attend(attend, backend):
    def wrong(*args, output, **kwargs):
        attend(*args, output=output, **kwargs)
        step = args[5]
        is_first_choice = backend == "NATIVE_PAGED"
        for i, length in enumerate(step.seq_lens if step else ()):
            rows = output[slice(*step.query_start_loc[i : i + 2])]
            is_late_decode = len(rows) == 1 and length > 200
            if "every decode" in _active and is_late_decode:
                rows.zero_()
            if "decode" in _active and is_late_decode and is_first_choice:
                rows.zero_()
            if "nan" in _active and length > 200 and is_first_choice:
                rows.fill_(torch.nan)
            if "slightly" in _active and is_late_decode:
                rows.mul_(_SLIGHTLY[backend])
            if "batch" in _active and len(rows) == 1 and i:
                rows.copy_(output[0])

    return wrong


def _add_requests(add, cache_config):
    def wrong(step):
        if "slow" in _active and any("audit" in r for r in step.num_scheduled_tokens):
            print("A slow step of the audit.", flush=True)
            time.sleep(1)
        is_wrong = _active & {"hit", "bounded replay"}
        for request in step.scheduled_new_reqs if is_wrong else ():
            blocks = request.block_ids[0]
            hits = request.num_computed_tokens // cache_config.block_size
            blocks[:hits] = [blocks[0]] * hits
        return add(step)

    return wrong


def _accept(sample):
    def wrong(logits, cache, drafts, *args, **kwargs):
        favoured = logits.scatter(1, drafts.roll(-1).long().clamp(0)[:, None], 1e4)
        return sample(favoured, cache, drafts, *args, **kwargs)

    return wrong


def _go_stale():
    if "SIMULATED_CARD" in os.environ:
        from tests.support.cards.graphs import Graph

        Graph.replay = lambda self: None
        return
    from cpu_plugin.replay.steps import Recording

    play = Recording.play
    Recording.play = lambda self, new: play(self, self.inputs if self.checked else new)


def _load_model(self, *args, load=GPUModelRunner.load_model, **kwargs):
    load(self, *args, **kwargs)
    if "stale" in _active:
        return _go_stale()
    if "drafts" in _active:
        rejection_sampler.rejection_sample = _accept(rejection_sampler.rejection_sample)
    self.add_requests = _add_requests(self.add_requests, self.cache_config)
    for layer in self.compilation_config.static_forward_context.values():
        layer.bounded_replay = "bounded replay" in _active  # as DeepSeek-V4.1's say
        layer.impl.forward = _attend(layer.impl.forward, layer.attn_backend.get_name())


GPUModelRunner.load_model = _load_model
