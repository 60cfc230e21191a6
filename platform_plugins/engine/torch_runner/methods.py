"""The methods of vLLM to replace, by class and name.

Their kernels take tables of raw addresses, or need sizes that only the object knows.
PyTorch cannot follow a device address, so these go back to the tensors behind them.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.buffer_utils import FusedStagedWriter, StagedWriteTensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.mm.rope import RopeState
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.prompt_embeds import PromptEmbedsState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.utils import AttentionGroup, KVBlockZeroer

from platform_plugins.engine.compat import held_prompt_embeds
from platform_plugins.kernels.pools import zero_blocks
from platform_plugins.kernels.runner import block_tables, speculation
from platform_plugins.kernels.runner.host import (
    batch_is_greedy,
    batch_only_decodes,
    upper_bound,
)
from platform_plugins.kernels.runner.indexing import arange, locate, read_rows
from platform_plugins.kernels.upload import upload


def _apply_fused_writes(
    self: FusedStagedWriter,
    tensors: Sequence[StagedWriteTensor],
    output_ptrs: Tensor,
    output_strides: Tensor,
) -> None:
    for tensor in tensors:
        tensor.apply_write()


def _gather_block_tables(
    self: BlockTables,
    idx_mapping: Tensor,
    num_reqs_padded: int,
    out: Sequence[Tensor] | None = None,
    out_ptrs: Tensor | None = None,
    num_computed_tokens: Tensor | None = None,
) -> tuple[Tensor, ...]:
    num_rows = num_reqs_padded
    if out is None:
        out = self.input_block_tables
        num_rows = max(num_rows, self._num_dirty_rows)
        self._num_dirty_rows = idx_mapping.shape[0]
    for group, table in enumerate(self.block_tables):
        first_block = None
        reach = self._sliding_window_reach[group]
        if reach > 0 and num_computed_tokens is not None:
            first_token = (num_computed_tokens[idx_mapping] - reach).clamp_(min=0)
            first_block = first_token // self.block_sizes[group]
        block_tables.gather_block_table(
            out[group][:num_rows],
            table.gpu,
            idx_mapping,
            self.num_blocks.gpu[group],
            int(self.num_blocks.np[group].max()),
            first_block,
        )
    return tuple(table[:num_reqs_padded] for table in out)


def _compute_slot_mappings(
    self: BlockTables,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    num_tokens_padded: int,
    out: Tensor | None = None,
) -> Tensor:
    slot_mappings: Tensor = self.slot_mappings if out is None else out
    if not (batch_only_decodes.get() and all(self._slot_mapping_enabled)):
        slot_mappings.fill_(block_tables.PAD_SLOT_ID)
    positions = positions[:num_tokens_padded]
    num_tokens = positions.shape[0]
    requests = block_tables.token_requests(idx_mapping, query_start_loc, num_tokens)
    for group, table in enumerate(self.block_tables):
        if self._slot_mapping_enabled[group]:
            slot_mappings[group, :num_tokens] = block_tables.compute_slot_mapping(
                table.gpu, self.block_sizes[group], requests, positions
            )
    return slot_mappings[:, :num_tokens_padded]


def _init_zeroer(
    self: KVBlockZeroer,
    device: torch.device,
    attn_groups_iter: Iterable[AttentionGroup],
    kernel_block_sizes: list[int],
    static_forward_context: dict[str, Any],
    num_blocks: int,
    runner_only_attn_layers: set[str] | None = None,
) -> None:
    # Keyed by view, since layers that share a cache need it zeroed only once.
    caches: dict[tuple[object, ...], Tensor] = {}
    for group in attn_groups_iter:
        if not isinstance(group.kv_cache_spec, AttentionSpec):
            continue
        if group.kv_cache_group_id >= len(kernel_block_sizes):
            continue
        for name in set(group.layer_names) - (runner_only_attn_layers or set()):
            cache = static_forward_context[name].kv_cache
            if not isinstance(cache, Tensor) or cache.device.type != device.type:
                continue
            if group.kernel_block_stride:
                cache = group.map_kv_cache_to_manager_blocks(cache, num_blocks)
            view = (cache.data_ptr(), cache.dtype, cache.shape, cache.stride())
            # One of the scheduler's blocks may be several of the kernel's.
            caches[view] = cache.unflatten(0, (num_blocks, -1))
    self.device = device
    self.kv_caches = list(caches.values())


def _zero_block_ids(self: KVBlockZeroer, block_ids: list[int]) -> None:
    if not block_ids:
        return
    index = upload(block_ids, self.device)
    for cache in self.kv_caches:
        zero_blocks(cache, index)


def _prepare_rope_positions(
    self: RopeState,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    input_positions: Tensor,
) -> None:
    """Fill the batch's columns of `[num_dims, max_num_tokens]` M-RoPE positions.

    A prefill reads them from `[max_num_reqs * num_dims, max_model_len]`
    `prefill_positions`. A decode adds the request's delta to its plain positions.
    """
    out, num_dims = self.positions, self.positions.shape[0]
    cu_lens = query_start_loc[: idx_mapping.shape[0] + 1]
    size = upper_bound(cu_lens, input_positions.shape[0])
    row, offset = locate(cu_lens, size)
    req = idx_mapping[row]
    pos = input_positions[:size]
    dim = arange(num_dims, out).unsqueeze(1)
    rope = torch.where(
        input_positions[cu_lens[row]] < prefill_lens[req],
        read_rows(self.prefill_positions.gpu, req * num_dims + dim, pos),
        pos + self.prefill_delta.gpu[req],
    )
    out[:, :size] = torch.where(offset < cu_lens.diff()[row], rope, out[:, :size])


def _apply_prompt_embeds(
    self: PromptEmbedsState,
    input_batch: InputBatch,
    num_computed_tokens: Tensor,
    inputs_embeds: Tensor,
) -> None:
    if not (held := held_prompt_embeds(self)):
        return
    # Each prompt is a tensor of its own, so it takes one copy per prefill chunk.
    # The host's count of computed tokens is exact until a request starts decoding.
    computed = input_batch.num_computed_tokens_np
    lengths = self.embeds_lens.np[input_batch.idx_mapping_np]
    for i in (computed < lengths).nonzero()[0]:
        start, end = input_batch.query_start_loc_np[i : i + 2]
        embeds, is_token_id = held[input_batch.req_ids[i]]
        # Counted from the end, since rows that were cached may have been left out.
        first = len(embeds) - int(lengths[i] - computed[i])
        # Tokens past the prompt, or flagged as ids, keep the embedding that they have.
        source = embeds[first : first + end - start]
        target = inputs_embeds[start : start + len(source)]
        if is_token_id is not None:
            keep = is_token_id[first : first + len(source), None] != 0
            source = torch.where(keep, target, source)
        target.copy_(source)


def _propose_ngrams(
    self: NgramGPUSpeculator,
    input_batch: InputBatch,
    attn_metadata: object,
    slot_mappings: object,
    last_hidden_states: object,
    aux_hidden_states: object,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    *_unused: object,
    dummy_run: bool = False,
    **_unused_keywords: object,
) -> Tensor:
    drafts: Tensor = self.drafts[: input_batch.num_reqs]
    if dummy_run:
        return drafts
    # A request that sampled is at most one token longer than what it just ran.
    width = int(input_batch.seq_lens_cpu_upper_bound.numpy().max()) + 1
    proposed = speculation.propose_ngram_drafts(
        self.req_states.all_token_ids.gpu[:, :width],
        input_batch.idx_mapping,
        self.req_states.total_len.gpu,
        num_sampled,
        last_sampled,
        self.min_n,
        self.max_n,
        self.num_speculative_steps,
    )
    return drafts.copy_(proposed)


def _noting_greedy_batches(stock: Callable[..., Any]) -> Callable[..., Any]:
    def sample(
        self: Any, logits: Tensor, input_batch: InputBatch, *rest: Any, **named: Any
    ) -> Any:
        states = getattr(self, "sampler", self).sampling_states
        is_greedy = not states.temperature.np[input_batch.idx_mapping_np].any()
        token = batch_is_greedy.set(is_greedy)
        try:
            return stock(self, logits, input_batch, *rest, **named)
        finally:
            batch_is_greedy.reset(token)

    return sample


def _preparing_inputs(stock: Callable[..., Any]) -> Callable[..., Any]:
    def prepare_inputs(
        self: GPUModelRunner,
        scheduler_output: Any,
        batch_req_state: Any,
        batch_desc: Any,
        num_active_loras: int,
    ) -> InputBatch:
        batch = batch_req_state
        computed = self.req_states.num_computed_tokens_np[batch.idx_mapping_np]
        self.only_decodes = (
            not (batch.has_prefill or self.speculative_config or self.use_pp)
            and batch.num_tokens == len(batch.req_ids) >= batch_desc.num_tokens
            and computed.max() + 1 < self.max_model_len
        )
        arguments = scheduler_output, batch, batch_desc, num_active_loras
        return _knowing_the_batch(stock)(self, *arguments)

    return prepare_inputs


def _knowing_the_batch(stock: Callable[..., Any]) -> Callable[..., Any]:
    """For the runner's methods that go on with the batch of `prepare_inputs`."""

    def method(self: GPUModelRunner, *args: Any, **kwargs: Any) -> Any:
        token = batch_only_decodes.set(getattr(self, "only_decodes", False))
        try:
            return stock(self, *args, **kwargs)
        finally:
            batch_only_decodes.reset(token)

    return method


METHODS: dict[tuple[type, str], Callable[..., Any]] = {
    (FusedStagedWriter, "apply"): _apply_fused_writes,
    (BlockTables, "gather_block_tables"): _gather_block_tables,
    (BlockTables, "compute_slot_mappings"): _compute_slot_mappings,
    (KVBlockZeroer, "__init__"): _init_zeroer,
    (KVBlockZeroer, "zero_block_ids"): _zero_block_ids,
    (RopeState, "prepare_positions"): _prepare_rope_positions,
    (PromptEmbedsState, "apply"): _apply_prompt_embeds,
    (NgramGPUSpeculator, "propose"): _propose_ngrams,
    (GPUModelRunner, "prepare_inputs"): _preparing_inputs(
        GPUModelRunner.prepare_inputs
    ),
    **{
        (GPUModelRunner, name): _knowing_the_batch(getattr(GPUModelRunner, name))
        for name in ("prepare_attn", "sample", "postprocess_sampled")
    },
    (Sampler, "__call__"): _noting_greedy_batches(Sampler.__call__),
    (RejectionSampler, "__call__"): _noting_greedy_batches(RejectionSampler.__call__),
}
