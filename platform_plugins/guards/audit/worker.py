"""Says what the audit can vary, and runs the steps in which it does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.sample import prompt_logprob

from platform_plugins.checks.asks import Tokens
from platform_plugins.checks.prompts import PROSE
from platform_plugins.checks.reading import Texts
from platform_plugins.guards.audit.links import Links
from platform_plugins.guards.audit.remedies import remedies
from platform_plugins.guards.audit.requests import PREFIX
from platform_plugins.guards.audit.scheduler import Describe, Description, Uncompiled
from platform_plugins.guards.audit.scope import Scope, has_narrow_cache
from platform_plugins.guards.base import Messages, WorkerPart
from platform_plugins.guards.shared.held_model import HeldModel, encoded
from platform_plugins.guards.shared.tracing import Kind, Layer
from platform_plugins.mixing import Mixin, Stock, mix_into, replaced

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.input_batch import InputBatch

# The spacing of float8's values.
_CACHE_ROUNDING = 2**-3
_ROWS_AT_A_TIME = 64


class AuditWorker(WorkerPart):
    def before_load(self) -> None:
        if self.config.parallel_config.tensor_parallel_size > 1:
            Links(self.config, self.runner.device).check(self.options.enforcing)

    def loaded(self) -> None:
        self._scope = Scope(self.runner)
        self.obstacle = self._scope.obstacle
        if not self.obstacle and self.runner.prompt_logprobs_worker:
            scorer = mix_into(
                self.runner.prompt_logprobs_worker, _ScoringOnlyWantedRows
            )
            scorer.masked_token_ids = self.runner.masked_token_ids

    def add_findings(self, orders: Messages, findings: Messages) -> None:
        if Describe not in orders or self.obstacle:
            return
        model = HeldModel.of(self.runner)
        found = list(remedies(self.config, model.layers))
        # Headroom has seen these tokens, so they overflow nothing.
        words = tuple(dict.fromkeys(model.calibration_tokens))
        description = Description(
            words,
            self._texts(words),
            self._scope.standard,
            self._scope.longest,
            is_batch_dependent=self._scope.rope_limit is not None,
            why_unwatched=self._scope.why_unwatched,
            has_step_cache=not self.config.model_config.enforce_eager,
            remedies=found,
        )
        findings.put(description)

    def _texts(self, words: Tokens) -> Texts:
        model = self.config.model_config
        if not (prose := tuple(encoded(model, PROSE))):
            return Texts((), words, ())
        first = cached_tokenizer_from_config(model).bos_token_id
        start = prose[:1] if prose[0] == first else ()
        return Texts(prose, tuple(dict.fromkeys(prose[1:])), start)

    @contextmanager
    def around_step(self, step: SchedulerOutput, orders: Messages) -> Iterator[None]:
        if (order := orders.read(Uncompiled)) is None:
            yield
            return
        model = HeldModel.of(self.runner)
        with ExitStack() as stack:
            batches = stack.enter_context(model.uncompiled_step())
            for layer in model.layers:
                if order.perturbed and layer.kind in (Kind.LINEAR, Kind.ATTENTION):
                    forward, size = layer.module.forward, self._rounding_of(layer)
                    perturbed = partial(_perturb, forward, size, order, batches)
                    stack.enter_context(replaced(layer.module, "forward", perturbed))
            yield

    def _rounding_of(self, layer: Layer) -> float:
        if layer.kind is Kind.ATTENTION and has_narrow_cache(self.config):
            return _CACHE_ROUNDING
        return torch.finfo(self.config.model_config.dtype).eps


def _perturb(
    forward: Stock,
    size: float,
    order: Uncompiled,
    batches: list[InputBatch],
    *a: Any,
    **kw: Any,
) -> Any:
    """Moves the requests' results by about their last digit, the same on every rank."""
    result, batch = forward(*a, **kw), batches[-1]
    values = result[0] if isinstance(result, tuple) else result
    if torch.is_tensor(values) and len(values) == batch.num_tokens_after_padding:
        for index, name in enumerate(batch.req_ids):
            if name in order.perturbed:
                rows = values[
                    slice(*batch.query_start_loc_np[index : index + 2].tolist())
                ]
                chance = np.random.default_rng(rows.shape[-1])
                moves = chance.uniform(-size, size, rows.shape[-1]).astype(np.float32)
                # In place: vLLM leaves no memory for a copy.
                rows.addcmul_(rows, torch.from_numpy(moves).to(rows.device, rows.dtype))
    return result


def _masking(
    logits_fn: Stock, masked: torch.Tensor, targets: torch.Tensor, own_rows: np.ndarray
) -> Stock:
    """vLLM applies --masked-token-ids as it decodes, and not as it scores a prompt.

    A prompt's own token stays, so that its logprob is finite.
    """
    is_own = torch.from_numpy(own_rows).to(targets.device)
    is_hidden = is_own[:, None] & (masked != targets[:, None])
    done = 0

    def next_chunk(states: torch.Tensor) -> torch.Tensor:
        nonlocal done
        logits, hidden = logits_fn(states), is_hidden[done : done + len(states)]
        logits[:, masked] = logits[:, masked].masked_fill(hidden, -torch.inf)
        done += len(states)
        return logits

    return next_chunk


class _ScoringOnlyWantedRows(Mixin):
    """vLLM scores every row of a step, for which a full card may have no memory."""

    masked_token_ids: torch.Tensor | None = None

    def compute_prompt_logprobs(
        self, logits_fn: Any, hidden_states: Any, batch: InputBatch, *args: Any
    ) -> Any:
        if not self.in_progress_prompt_logprobs:  # no request wants any
            return {}
        compute = partial(
            super().compute_prompt_logprobs, logits_fn, hidden_states, batch, *args
        )
        wants = self.uses_prompt_logprobs[batch.idx_mapping_np]
        if not wants.any():
            return compute()
        skipped = self.prompt_logprob_start[batch.idx_mapping_np]
        skipped = (skipped - batch.num_computed_prefill_tokens_np).clip(0)
        edges = batch.query_start_loc_np[: len(wants) + 1]
        end = int(edges[1:][wants].max())
        start = min(int((edges[:-1] + skipped)[wants].min()), end - 1)
        stock = prompt_logprob.compute_prompt_logprobs_with_chunking

        owners = [name.startswith(PREFIX) for name in batch.req_ids]

        def score(
            tokens: torch.Tensor, states: torch.Tensor, fn: Any, *rest: Any
        ) -> Any:
            if self.masked_token_ids is not None and any(owners):
                own_rows = np.repeat(owners, np.diff(edges))[start:end]
                fn = _masking(fn, self.masked_token_ids, tokens[start:end], own_rows)
            parts = stock(tokens[start:end], states[start:end], fn, *rest)
            whole = [part.new_zeros(len(tokens), *part.shape[1:]) for part in parts]
            for padded, part in zip(whole, parts, strict=True):
                padded[start:end] = part
            return whole

        rows = _ROWS_AT_A_TIME if any(owners) else prompt_logprob.CHUNK_SIZE
        with (
            replaced(prompt_logprob, "compute_prompt_logprobs_with_chunking", score),
            replaced(prompt_logprob, "CHUNK_SIZE", rows),
        ):
            return compute()
