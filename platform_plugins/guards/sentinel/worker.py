"""Puts the watch into the runner's samplers, and zeroes poisoned blocks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from vllm.model_executor.layers.mamba.abstract import MambaBase

from platform_plugins.guards.base import Messages, WorkerPart
from platform_plugins.guards.sentinel import sampler as watched
from platform_plugins.guards.sentinel.scheduler import DummyWeights, Scrub
from platform_plugins.host import host
from platform_plugins.kernels.pools import zero_blocks
from platform_plugins.kernels.upload import upload
from platform_plugins.log import get_logger
from platform_plugins.mixing import mix_into, unmix

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

logger = get_logger(__name__)


class SentinelWorker(WorkerPart):
    _counted_nans = False
    """Whether vLLM did, before the flags took the place of its counts."""

    def loaded(self) -> None:
        runner, sampler = self.runner, self.runner.sampler
        sharded = runner.batch_sharder is not None
        watch = watched.RowWatch(self.options.enforcing, sharded, host().row_scan())
        self._watch, watch.flat = watch, runner.load_config.load_format != "dummy"
        watch.read = self.options.watches_requests
        if os.environ.get("VLLM_RAISE_ON_LOGIT_NANS", "0") != "0":
            self.obstacle = (
                "VLLM_RAISE_ON_LOGIT_NANS asks vLLM to stop the engine instead"
            )
        elif sampler is None:
            return
        elif not isinstance(sampler, watched.Sampler) or self.config.diffusion_config:
            self.obstacle = f"this model has its own sampler, {type(sampler).__name__}"
        else:
            mix_into(sampler, watched.WatchedSampler).watch = watch
            grammars = runner.structured_outputs_worker
            mix_into(grammars, watched.WatchedGrammar).watch = watch
            if (verifier := runner.rejection_sampler) is not None:
                mix_into(verifier, watched.WatchedRejectionSampler).watch = watch
            # Only with this set does a sharded batch gather the other ranks' flags.
            self._counted_nans, sampler.compute_nans = sampler.compute_nans, sharded

    def turn_off(self) -> None:
        runner = self.runner
        if isinstance(runner.sampler, watched.WatchedSampler):
            runner.sampler.compute_nans = self._counted_nans
        unmix(runner.sampler, watched.WatchedSampler)
        unmix(runner.structured_outputs_worker, watched.WatchedGrammar)
        unmix(runner.rejection_sampler, watched.WatchedRejectionSampler)

    def cache_allocated(self) -> None:
        # Later would be too late: an extensible cache shrinks, and some views do not.
        if self.runner.kv_block_zeroer is None:
            self._add_zeroer()

    def _add_zeroer(self) -> None:
        try:
            self.runner._init_kv_zero_meta()
            # A host may launch it too, once it exists. Block 0 holds nothing.
            self.runner.kv_block_zeroer.zero_block_ids([0])
        except Exception:
            self.runner.kv_block_zeroer = None
            logger.exception("The sentinel cannot zero the blocks of this KV cache.")

    @contextmanager
    def around_step(self, step: SchedulerOutput, orders: Messages) -> Iterator[None]:
        if scrub := orders.read(Scrub):
            if self.runner.kv_block_zeroer is None:
                step.new_block_ids_to_zero = None
            for layer in self.config.compilation_config.static_forward_context.values():
                if isinstance(layer, MambaBase):
                    for states in layer.kv_cache:
                        zero_blocks(states, upload(scrub.block_ids, states.device))
        yield

    def add_findings(self, orders: Messages, findings: Messages) -> None:
        if not self._watch.flat:
            findings.put(DummyWeights())

    def after_weights_change(self) -> None:
        self._watch.flat = True
