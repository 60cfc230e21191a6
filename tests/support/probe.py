"""A vLLM worker extension that plays the faulty device, and looks inside the worker."""

import json
from collections import Counter
from functools import partial
from itertools import accumulate

import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from platform_plugins.options import options_of
from tests.support import cards
from tests.support.cards.counting import count_on_a_real_card, counts
from tests.support.faults import Faults

if cards.REAL:
    count_on_a_real_card()


class Probe(Faults):
    @torch.inference_mode()
    def probe(self, method, arguments):
        return json.dumps(getattr(self, f"probe_{method}")(**json.loads(arguments)))

    def probe_options(self):
        return options_of(self.vllm_config).model_dump(mode="json")

    def probe_guards_running(self):
        return list(self.guards.parts)

    def probe_threads(self):
        return torch.get_num_threads()

    def probe_count_graphs(self):
        """Captures, replays and Inductor's kernels so far."""
        return dict(counts)

    def probe_count_live_graphs(self):
        from tests.support.cards.graphs import alive

        return len(alive)

    def probe_schedules_ahead(self):
        return self.scheduler_config.async_scheduling

    def probe_start_measuring_memory(self):
        """Torch's peak in each step from now on, after that of vLLM's profiling."""
        runner = self.model_runner
        self._peaks = []

        def measured(function, *args, **kwargs):
            with torch.profiler.profile(profile_memory=True) as profile:
                result = function(*args, **kwargs)
            events = profile.profiler.kineto_results.events()
            changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.nbytes())
            self._peaks.append(max(accumulate((n for _, n in changes), initial=0)))
            return result

        measured(runner.profile_run)
        self._patch(runner, "execute_model", partial(measured, runner.execute_model))

    def probe_memory_peaks(self):
        return self._peaks

    def probe_load_weights(self, path, how, only=""):
        """As a training loop does, with the tensors whose names hold `only`."""
        tensors = [item for item in load_file(path).items() if only in item[0]]
        if how == "directly":
            self.model_runner.model.load_weights(tensors)
        elif how == "reload":
            self.reload_weights(tensors)
        else:
            # In place of the transport.
            self.weight_transfer_engine.update_weights = lambda _: (
                self.model_runner.model.load_weights(tensors)
            )
            self.start_weight_update()
            self.update_weights({})
            self.finish_weight_update()

    def probe_activation_dtypes(self):
        return sorted({str(cache.dtype) for cache in self.model_runner.kv_caches})

    def probe_weight_bytes(self):
        """Every tensor of the model but its caches of positions, counted once."""
        model = self.model_runner.model
        storages = {
            tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes()
            for name, tensor in [*model.named_parameters(), *model.named_buffers()]
            if "cos_sin_cache" not in name
        }
        return sum(storages.values())

    def probe_corrupt_logits(self, request_id, position, value, columns=None, times=1):
        """Overwrites the logits that a request computes at one position."""
        runner = self.model_runner
        state = runner.model_state
        remaining = [times]
        sample, compute = runner.sample, state.compute_sample_logits
        batches = []

        def remember_batch(hidden_states, batch, grammar_output):
            batches[:] = [batch]
            return sample(hidden_states, batch, grammar_output)

        def corrupt(hidden_states):
            logits, (batch,) = compute(hidden_states), batches
            positions = batch.positions[batch.logits_indices]
            for index, name in enumerate(batch.req_ids):
                for row in range(*batch.cu_num_logits_np[index : index + 2]):
                    if (
                        request_id in name
                        and positions[row] == position
                        and remaining[0]
                    ):
                        remaining[0] -= 1
                        logits[row, columns or slice(None)] = float(value)
            return logits

        runner.sample, state.compute_sample_logits = remember_batch, corrupt

    def probe_stop_corrupting(self):
        vars(self.model_runner).pop("sample", None)
        vars(self.model_runner.model_state).pop("compute_sample_logits", None)

    def probe_poison_cache(self):
        """Puts NaN in every block that holds anything."""
        for cache in self.model_runner.kv_caches:
            cache[cache.flatten(1).any(dim=1)] = torch.nan

    def probe_clear_cache(self):
        for cache in self.model_runner.kv_caches:
            cache.zero_()

    def probe_count_values_in_block_0(self):
        return sum(int(cache[0].count_nonzero()) for cache in self._paged_caches())

    def probe_count_poisoned_blocks(self):
        caches = self.model_runner.kv_caches
        return sum(int((~c.isfinite()).flatten(1).any(dim=1).sum()) for c in caches)

    def probe_start_counting_launches(self):
        """On the simulated NPU: what happens between the starts of two steps."""
        from tests.support.npu import counts as launches

        self._steps = []
        execute_model = self.model_runner.execute_model

        def counted(scheduled, *args, **kwargs):
            if self._steps:
                self._steps[-1] |= launches
            tokens = scheduled.num_scheduled_tokens.values()
            self._steps.append({"tokens": sum(tokens), "requests": len(tokens)})
            launches.clear()
            return execute_model(scheduled, *args, **kwargs)

        self.model_runner.execute_model = counted

    def probe_stop_counting_launches(self):
        del self.model_runner.execute_model
        return self._steps[:-1]

    def probe_start_counting_gpu_work(self):
        """On a simulated GPU: each step's launches, and its reads from the device."""
        from tests.support.cards.launches import Launches

        self._steps = []

        def counted(function, starts_step, *args, **kwargs):
            if starts_step:
                self._steps.append(Counter())
            with (launches := Launches()).counting(), _HostReads() as reads:
                result = function(*args, **kwargs)
            self._steps[-1] += launches.counts + reads.counts
            return result

        runner = self.model_runner
        runner.execute_model = partial(counted, runner.execute_model, True)
        runner.sample_tokens = partial(counted, runner.sample_tokens, False)

    def probe_stop_counting_gpu_work(self):
        del self.model_runner.execute_model, self.model_runner.sample_tokens
        return self._steps

    def probe_start_counting_reads(self):
        sample_tokens = self.model_runner.sample_tokens
        self._reads = _HostReads()

        def counted(grammar_output):
            self._reads.counts["steps"] += 1
            with self._reads:
                return sample_tokens(grammar_output)

        self.model_runner.sample_tokens = counted

    def probe_stop_counting_reads(self):
        del self.model_runner.sample_tokens
        return self._reads.counts


class _HostReads(TorchFunctionMode):
    """Counts the calls that would wait for an accelerator, and the queued copies."""

    _WAITING = frozenset(
        ["item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__"]
    )

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "to" and "cpu" in [a for a in args[1:] if isinstance(a, str)]:
            self.counts["queued" if kwargs.get("non_blocking") else "waiting"] += 1
        elif name in self._WAITING:
            self.counts["waiting"] += 1
        elif name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(getattr(i, "dtype", None) == torch.bool for i in indices):
                self.counts["waiting"] += 1
        return function(*args, **kwargs)
