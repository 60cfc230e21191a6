"""A model's own sampler that skips vLLM's, as DeepSeek-V4.1's does on an MI355."""

from types import SimpleNamespace

import pytest
import torch

from platform_plugins.guards.sentinel import sampler as watched
from platform_plugins.kernels.row_scan import scan_rows
from platform_plugins.mixing import mix_into


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("MonoSampler", watched.WatchedSampler),
        ("MonoRejectionSampler", watched.WatchedRejectionSampler),
    ],
)
def test_its_tokens_pass_the_sentinel(name, ours):
    theirs = pytest.importorskip("vllm.models.deepseek_v41.amd.mono.lm_head.sampler")
    tokens, count = torch.tensor([[7]]), torch.tensor([1])
    served = SimpleNamespace(sampled=tokens, num_sampled=count, num_rejected=0 * count)
    sampler = object.__new__(getattr(theirs, name))
    sampler.mono_head = SimpleNamespace(take=lambda batch: served)
    mix_into(sampler, ours).watch = watched.RowWatch(True, False, scan_rows)
    output = sampler(None, SimpleNamespace(num_reqs=1))
    assert output.sampled_token_ids is tokens
    assert output.num_nans is None
