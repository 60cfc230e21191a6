"""Brings a step's lengths to the host once, so that no layer waits for the device."""

from itertools import pairwise
from typing import Any

from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata

from platform_plugins.kernels.attention_step import AttentionStep


class AttentionStepBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # vLLM's is abstract
        super().__init__(*args, **kwargs)
        self._speculates = self.vllm_config.speculative_config is not None

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AttentionStep:
        common = common_attn_metadata
        starts = common.query_start_loc_cpu.tolist()
        lengths = common.seq_lens_cpu_upper_bound
        on_host = common.seq_lens.device.type == "cpu"
        # The host's lengths count every draft as accepted.
        if on_host or self._speculates or lengths is None:
            lengths = common.seq_lens
        seq_lens = lengths[: len(starts) - 1].tolist()

        # A token of a real request always has a slot. vLLM's dummy batches have none,
        # and from the host they look like a batch of whole prompts.
        slots = common.slot_mapping[: starts[-1]]
        may_be_dummy = seq_lens == [end - start for start, end in pairwise(starts)]
        has_padding = (on_host or may_be_dummy) and bool((slots < 0).any())
        return AttentionStep(
            num_actual_tokens=starts[-1],
            query_start_loc=starts,
            seq_lens=seq_lens,
            block_table=common.block_table_tensor,
            slot_mapping=slots,
            all_have_slots=not has_padding,
        )
