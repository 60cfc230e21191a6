"""Seeded ragged batches, laid out as the runner lays them out."""

import zlib

import torch

MAX_NUM_REQS = 9
MAX_MODEL_LEN = 48
MAX_NUM_TOKENS = 64
NUM_DRAFTS = 3
# Not a whole number of bytes or of 32-bit words.
VOCAB_SIZE = 203
# Histories use few tokens, so that n-grams, bad words and markers turn up in them.
NUM_COMMON_TOKENS = 3


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def cumulative(lengths):
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


class Batch:
    """Six requests in shuffled slots.

    In a "decode" batch each runs one token. Any other also has a prefill that ends
    and one that does not, and a "drafts" batch speculates, once inside a prefill.
    """

    def __init__(self, kind):
        self.generator = torch.Generator().manual_seed(zlib.crc32(kind.encode()))
        self.num_reqs = n = 6
        self.idx_mapping = idx = torch.randperm(MAX_NUM_REQS, generator=self.generator)[
            :n
        ]
        self.all_token_ids = self.randint(
            0, NUM_COMMON_TOKENS, MAX_NUM_REQS, MAX_MODEL_LEN
        )
        self.prompt_len = self.randint(8, 16, MAX_NUM_REQS)
        self.prefill_len = self.prompt_len + self.randint(0, 3, MAX_NUM_REQS)
        self.total_len = self.prefill_len + self.randint(1, 12, MAX_NUM_REQS)
        self.num_computed = self.total_len - 1

        num_drafts = torch.zeros(n, dtype=torch.int32)
        if kind.startswith("drafts"):
            num_drafts = ints([0, 0, 2, NUM_DRAFTS, 1, NUM_DRAFTS])
        self.query_len = num_drafts + 1
        if kind != "decode":
            for row, (remaining, scheduled) in enumerate([(5, 5), (7, 4), (1, 1)]):
                self.total_len[idx[row]] = self.prefill_len[idx[row]]
                self.num_computed[idx[row]] = self.prefill_len[idx[row]] - remaining
                self.query_len[row] = scheduled + num_drafts[row]

        self.query_start_loc = cumulative(self.query_len)
        self.num_tokens = int(self.query_len.sum())
        self.seq_lens = self.num_computed[idx] + self.query_len
        self.positions = torch.cat(
            [
                torch.arange(start, end)
                for start, end in zip(
                    self.num_computed[idx], self.seq_lens, strict=True
                )
            ]
        )

        self.logits_per_req = num_drafts + 1
        self.cu_num_logits = cumulative(self.logits_per_req)
        self.num_logits = int(self.logits_per_req.sum())
        row = torch.arange(n).repeat_interleave(self.logits_per_req)
        self.expanded_idx_mapping = idx[row]
        self.local_pos = (torch.arange(self.num_logits) - self.cu_num_logits[row]).int()
        first = self.query_start_loc[1:] - self.logits_per_req
        self.logits_indices = (first[row] + self.local_pos).long()
        self.pos = self.positions[self.logits_indices]
        self.input_ids = self.randint(0, NUM_COMMON_TOKENS, self.num_logits)
        self.logits = 3 * self.randn(self.num_logits, VOCAB_SIZE)
        self.seeds = torch.randint(
            -(2**63), 2**63 - 1, (MAX_NUM_REQS,), generator=self.generator
        )

    def randint(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator).int()

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def per_request(self, *values):
        """`[max_num_reqs]`, with `values` repeating along the batch."""
        state = torch.tensor(values[:1]).repeat(MAX_NUM_REQS)
        state[self.idx_mapping] = torch.tensor(values * self.num_reqs)[: self.num_reqs]
        return state if state.is_floating_point() else state.int()

    def distinct_tokens(self, width):
        """`[max_num_reqs, width]` token ids with no repeat in a row."""
        return self.randn(MAX_NUM_REQS, VOCAB_SIZE).argsort(1)[:, :width].int()
