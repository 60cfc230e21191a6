"""Reads the sentinel's findings out of a step's output."""

from collections.abc import Iterator

from vllm.v1.outputs import ModelRunnerOutput

from platform_plugins.guards.sentinel import Fault
from platform_plugins.kernels.row_scan import RowState


def faults_in(output: ModelRunnerOutput) -> Iterator[tuple[str, Fault]]:
    # Pooled vectors are on the host by now, so they need no flag from the device.
    for request_id, vector in zip(
        output.req_ids, output.pooler_output or (), strict=False
    ):
        if (
            vector is not None
            and vector.is_floating_point()
            and not vector.isfinite().all()
        ):
            state = RowState.NAN if vector.isnan().any() else RowState.INF
            yield request_id, Fault(state, model_at_fault=True)

    flags = output.num_nans_in_logits
    if not flags or min(flags.values()) >= 0:
        return
    output.num_nans_in_logits = None
    for request_id, tokens in zip(
        output.req_ids, output.sampled_token_ids, strict=True
    ):
        # A prompt's earlier chunks have a row of logits too, but emit no token.
        if flags[request_id] and tokens:
            yield request_id, Fault.from_flag(flags[request_id])
