"""The sentinel in the worker: a flag for each request, made on the device.

The flags take the place of vLLM's NaN counts in `SamplerOutput.num_nans`, which is
copied to the host along with the sampled tokens, before the same single wait.
"""

from typing import Any

import torch
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from platform_plugins.kernels.row_scan import (
    RowScan,
    first_emitted_flag,
    pack_flags,
)
from platform_plugins.log import get_logger

logger = get_logger(__name__)


class RowWatch:
    """Follows one step's logits through the grammar and the sampling parameters."""

    def __init__(self, blank: bool, sharded: bool, scan: RowScan) -> None:
        self._scan = scan
        self.blank = blank
        self.sharded = sharded
        self.flat = True
        """Whether the model is at fault for a row whose logits are all equal."""
        self.read = False
        """Whether a healthy row's flag is its reading."""
        self._has_missed_a_step = False
        self._before_grammar: torch.Tensor | None = None
        # A list, because the rejection sampler takes a large batch in chunks.
        self._flags: list[torch.Tensor] = []

    def see_unmasked(self, logits: torch.Tensor) -> None:
        self._before_grammar = self._scan(logits, False, self.flat, read=self.read)

    def see_processed(self, raw: torch.Tensor, processed: torch.Tensor) -> None:
        if self._before_grammar is not None:
            flags = self._scan(processed, self.blank, False)
        elif processed is raw:
            flags = self._scan(raw, self.blank, self.flat, read=self.read)
        else:
            flags = self._scan(processed, self.blank, self.flat, raw, self.read)
        self._flags.append(flags)

    def attach_flags(self, output: SamplerOutput, batch: InputBatch) -> SamplerOutput:
        if not self._flags:
            # A model's own sampler has drawn its tokens inside a fused kernel.
            self._before_grammar = None
            if not self._has_missed_a_step:
                logger.warning("The sentinel does not see steps with a fused sampler.")
            self._has_missed_a_step = True
            return output
        flags = self._flags[0] if len(self._flags) == 1 else torch.cat(self._flags)
        if self._before_grammar is not None:
            flags = pack_flags(self._before_grammar, flags)
        self._flags, self._before_grammar = [], None

        num_rows = flags.numel()
        if num_rows > batch.num_reqs:
            max_rows = output.sampled_token_ids.shape[1]
            flags = first_emitted_flag(
                flags, batch.cu_num_logits, output.num_sampled, max_rows
            )
            if self.sharded:  # vLLM's gather adds up each request's rows
                first_rows = batch.cu_num_logits[:-1].long()
                flags = flags.new_zeros(num_rows).index_add_(0, first_rows, flags)
        output.num_nans = flags
        return output


class WatchedGrammar(StructuredOutputsWorker):
    watch: RowWatch

    def apply_grammar_bitmask(self, logits: torch.Tensor, *args: Any) -> None:
        self.watch.see_unmasked(logits)
        super().apply_grammar_bitmask(logits, *args)


class WatchedSampler(Sampler):
    watch: RowWatch

    def __call__(self, logits: torch.Tensor, input_batch: InputBatch) -> SamplerOutput:
        output = super().__call__(logits, input_batch)
        return self.watch.attach_flags(output, input_batch)

    def apply_sampling_params(
        self,
        logits: torch.Tensor,
        expanded_idx_mapping: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: Any,
        *args: Any,
        skip_top_k_top_p: bool = False,
    ) -> torch.Tensor:
        # Top-k and top-p cannot empty a row, but can crash on one that is already bad.
        processed = super().apply_sampling_params(
            logits,
            expanded_idx_mapping,
            idx_mapping,
            idx_mapping_np,
            *args,
            skip_top_k_top_p=True,
        )
        self.watch.see_processed(logits, processed)
        if skip_top_k_top_p or processed is logits:
            return processed
        return self.sampling_states.apply_top_k_top_p(
            processed, expanded_idx_mapping, idx_mapping_np
        )


class WatchedRejectionSampler(RejectionSampler):
    watch: RowWatch

    def __call__(
        self, logits: torch.Tensor, input_batch: InputBatch, *args: Any
    ) -> SamplerOutput:
        output = super().__call__(logits, input_batch, *args)
        return self.watch.attach_flags(output, input_batch)
