"""Our gated delta rule against Transformers' token-by-token one."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import (
    torch_recurrent_gated_delta_rule,
)

from platform_plugins.kernels.gated_delta import causal_convolution, gated_delta_rule


@pytest.mark.parametrize("length", [1, 2, 63, 64, 150])
@pytest.mark.parametrize("case", ["random", "one key, no decay", "fast decay"])
def test_the_rule(length, case):
    torch.manual_seed(length)
    query, key = torch.randn(2, 3, length, 2, 16)
    value, state = torch.randn(3, length, 4, 8), torch.randn(3, 4, 8, 16)
    decay, beta = -torch.rand(3, length, 4), torch.rand(3, length, 4)
    if case == "one key, no decay":  # where inverting by a power series cancels badly
        key, decay, beta = key[:, :1].expand_as(key), decay * 0, beta * 0 + 1
    elif case == "fast decay":
        decay *= 40
    expected, last = torch_recurrent_gated_delta_rule(
        *(x.repeat_interleave(2, dim=2) for x in (query, key)),
        value,
        g=decay,
        beta=beta,
        initial_state=state.mT.clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    output, state = gated_delta_rule(query, key, value, decay, beta, state)
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(state, last.mT, atol=2e-4, rtol=1e-3)


def test_a_convolution_in_two_pieces():
    x, weight = torch.randn(2, 9, 5), torch.randn(5, 4)
    expected = F.silu(F.conv1d(F.pad(x.mT, (3, 0)), weight[:, None], groups=5)).mT
    first, window = causal_convolution(x[:, :2], torch.zeros(2, 3, 5), weight)
    second, _ = causal_convolution(x[:, 2:], window, weight)
    torch.testing.assert_close(torch.cat([first, second], dim=1), expected)
