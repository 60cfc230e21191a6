"""Why `--fp32-reduce state` exists: vLLM's gated-delta-net kernel, on a state of each
type. `tests/cards` checks that the option sets that type."""

import pytest
import torch
import triton.language as tl
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator
from vllm.third_party.flash_linear_attention.ops import fused_recurrent


def read_back(setting):
    """Stores a value under a short key, and reads it back in the next decode step."""
    _, dtype = MambaStateDtypeCalculator.gated_delta_net_state_dtype(
        torch.float16, "auto", setting
    )
    state = torch.zeros(2, 1, 16, 16, dtype=dtype)
    key = torch.zeros(1, 1, 1, 16, dtype=torch.float16)
    key[..., 0] = 2
    value = torch.full_like(key, 40_000)  # the state holds key times value: 80,000
    for write in (1.0, 0.0):
        output, _ = fused_recurrent.fused_recurrent_gated_delta_rule(
            q=key / 4,
            k=key,
            v=value,
            g=torch.zeros(1, 1, 1),
            beta=torch.full((1, 1, 1), write),
            scale=1.0,
            initial_state=state,
            cu_seqlens=torch.tensor([0, 1]),
            ssm_state_indices=torch.tensor([1], dtype=torch.int32),
        )
    return output.flatten()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_float16_state_overflows_and_a_float32_one_does_not(monkeypatch):
    # The interpreter patches `tl.exp` after this module has taken a reference to it.
    monkeypatch.setattr(fused_recurrent, "exp", lambda x: tl.exp(x))
    assert not read_back("auto").isfinite().any()
    assert read_back("float32").tolist() == [40_000] * 16
