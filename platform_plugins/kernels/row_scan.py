"""Finds rows of logits that no token can be drawn from, without reading the device.

Each row gets one int32, its flag. A negative one is a fault. A healthy row has 0, or a
reading: its likeliest token, that token's logprob, and the row's entropy.

The entropy is Rényi's of order 1/2. It weighs the unlikely tokens more than Shannon's,
and so sets word salad further apart from text that is merely hard to guess.
"""

from enum import IntEnum
from functools import cache
from typing import NamedTuple, Protocol

import torch

from platform_plugins.kernels.maxima import reductions_show_nan, worst_kinds

# From the low bits up, a reading has the token's id modulo NUM_TOKENS, minus its
# logprob, and the entropy plus one step. The last two have room for 5 million tokens.
NUM_TOKENS, LEAST_READING = 1 << 18, 1 << 25
LOGPROB_STEPS, ENTROPY_STEPS = 8, 4
"""In a nat."""


class Reading(NamedTuple):
    token: int
    logprob: float
    entropy: float

    @classmethod
    def of(cls, flag: int) -> "Reading":
        entropy, rest = divmod(flag, LEAST_READING)
        surprisal, token = divmod(rest, NUM_TOKENS)
        return cls(token, -surprisal / LOGPROB_STEPS, (entropy - 1) / ENTROPY_STEPS)

    def is_likeliest(self, token: int) -> bool:
        return token % NUM_TOKENS == self.token


class RowScan(Protocol):
    def __call__(
        self,
        logits: torch.Tensor,
        blank: bool,
        flat: bool,
        raw: torch.Tensor | None = None,
        read: bool = False,
    ) -> torch.Tensor: ...


class RowState(IntEnum):
    # Negative, because flags travel in the field where vLLM can put a count of NaNs.
    HEALTHY = 0
    NAN = -1
    INF = -2
    ALL_MASKED = -3
    FLAT = -4


_BY_KIND = (RowState.ALL_MASKED, RowState.HEALTHY, RowState.INF, RowState.NAN)


def scan_rows(
    logits: torch.Tensor,
    blank: bool,
    flat: bool,
    raw: torch.Tensor | None = None,
    read: bool = False,
) -> torch.Tensor:
    """The RowState of each row of [num_rows, vocab_size] logits, as int32.

    With `blank`, bad rows are set to zero in place: some samplers crash on them, or
    return an id outside the vocabulary. The caller must drop their tokens.
    With `flat`, a row whose values are all equal is bad too.
    `raw` is the same rows before the sampling parameters. With it the result is that
    of `pack_flags`, and `flat` applies to `raw` alone.
    With `read`, a healthy row gives its reading, or that of `raw`'s row.
    """
    if raw is not None:
        from_model = scan_rows(raw, False, flat, read=read)
        return pack_flags(from_model, scan_rows(logits, blank, False))
    least, peak = logits.aminmax(dim=-1)
    kinds = worst_kinds(peak[:, None] if reductions_show_nan(logits) else logits)
    if flat:
        kinds = torch.add(kinds, least == peak, alpha=len(_BY_KIND))
    states = _states(logits.device)[kinds.long()]
    if blank and logits.device.type != "cpu":
        logits.masked_fill_((states != 0).unsqueeze(-1), 0)
    elif blank:
        # As integers, where 0 times NaN is 0. On a CPU, masked_fill takes 30x as long.
        bits = logits.view(torch.int16 if logits.element_size() == 2 else torch.int32)
        bits.mul_((states == 0).to(bits.dtype).unsqueeze(-1))
    return torch.where(states == 0, _readings(logits), states) if read else states


@cache
def _states(device: torch.device) -> torch.Tensor:
    """By `worst_kinds`, and then the same for rows whose values are all equal."""
    if_flat = [state or RowState.FLAT for state in _BY_KIND]
    states = torch.tensor([*_BY_KIND, *if_flat], dtype=torch.int32, device="cpu")
    return states.to(device)


def _readings(logits: torch.Tensor) -> torch.Tensor:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    logprob, token = logprobs.max(dim=-1)
    flattened = logprobs.mul_(0.5).log_softmax(-1).amax(dim=-1)
    nats = torch.sub(logprob, flattened, alpha=2)
    surprisal = (0.5 - LOGPROB_STEPS * logprob).to(torch.int32)
    entropy = (1.5 + ENTROPY_STEPS * nats).to(torch.int32)
    lower = torch.add(token.to(torch.int32) % NUM_TOKENS, surprisal, alpha=NUM_TOKENS)
    return torch.add(lower, entropy, alpha=LEAST_READING)


def pack_flags(
    from_model: torch.Tensor, after_parameters: torch.Tensor
) -> torch.Tensor:
    """One int32 for each row, from its states before and after sampling parameters."""
    faults = torch.add(from_model.clamp(max=0), after_parameters, alpha=len(RowState))
    return torch.where(after_parameters == 0, from_model, faults)


def unpack_flag(flag: int) -> tuple[RowState, RowState]:
    after_parameters, from_model = divmod(-flag, len(RowState))
    return RowState(-from_model), RowState(-after_parameters)


def first_emitted_flag(
    flags: torch.Tensor,
    cu_num_logits: torch.Tensor,
    num_sampled: torch.Tensor,
    max_rows: int,
) -> torch.Tensor:
    """One flag for each request, where speculation gives it up to `max_rows` rows.

    flags: [num_rows]. cu_num_logits: [num_reqs + 1]. num_sampled: [num_reqs].
    It is that of the first bad row, or else of the first row.
    Rows after a rejected draft do not count: a healthy request can have an empty one.
    """
    offsets = torch.arange(max_rows, device=flags.device)
    rows = (cu_num_logits[:-1, None] + offsets).clamp_(max=len(flags) - 1)
    emitted = flags[rows] * (offsets < num_sampled[:, None])
    first = (emitted < 0).to(torch.int32).argmax(dim=1, keepdim=True)
    return emitted.gather(1, first).squeeze(1)
