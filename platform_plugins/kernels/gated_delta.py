"""The gated delta rule of Qwen3.5's linear attention, in plain PyTorch and in fp32.

For each token and head, with a state S of [value_size, key_size]:

    S = exp(decay) * S;  S += beta * (v - S k) k^T;  output = S q

Tensors have a batch of sequences of equal length as their first dimension.
"""

import torch
import torch.nn.functional as F

_CHUNK = 64


def causal_convolution(
    x: torch.Tensor, window: torch.Tensor, weight: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """x: [batch, length, channels]. window: the [batch, width - 1, channels] before it.
    weight: [channels, width]. Returns the result after SiLU, and the next window."""
    inputs = torch.cat((window.float(), x.float()), dim=1)
    length, taps = x.shape[1], weight.float().T
    sums = inputs[:, :length] * taps[0]
    for offset in range(1, len(taps)):
        sums += inputs[:, offset : offset + length] * taps[offset]
    return F.silu(sums), inputs[:, length:]


def gated_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """query, key: [batch, length, key heads, key_size], before their L2 norm.
    value: [batch, length, heads, value_size]. decay, beta: [batch, length, heads].
    state: [batch, heads, value_size, key_size]. Returns the output and the state."""
    group = value.shape[2] // key.shape[2]
    query, key = (
        (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt())
        .unsqueeze(3)
        .expand(-1, -1, -1, group, -1)
        .flatten(2, 3)
        for x in (query, key)
    )
    inputs = (query * key.shape[-1] ** -0.5, key, value, decay, beta)
    advance = _one_token if value.shape[1] == 1 else _chunk
    outputs = []
    for chunk in zip(
        *(x.transpose(1, 2).split(_CHUNK, 2) for x in inputs), strict=True
    ):
        output, state = advance(*chunk, state)
        outputs.append(output)
    return torch.cat(outputs, dim=2).transpose(1, 2), state


def _one_token(*tensors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    query, key, value, decay, beta, state = tensors
    state = state * decay.exp()[..., None]
    state += (beta[..., None] * (value - key @ state.mT)).mT * key
    return query @ state.mT, state


def _chunk(*tensors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's correction depends on those before it, so all are solved at once."""
    query, key, value, decay, beta, state = tensors
    index = torch.arange(decay.shape[-1], device=decay.device)
    total = decay.cumsum(-1)[..., None]
    # Masked before the exponential, which would overflow above the diagonal.
    fading = (total - total.mT).masked_fill(index[:, None] < index, -torch.inf).exp()
    kept, beta = total.exp(), beta[..., None]
    inverse = _unit_lower_inverse(beta * fading * (key @ key.mT), index)
    corrections = inverse @ (beta * (value - kept * (key @ state.mT)))
    output = kept * (query @ state.mT) + (fading * (query @ key.mT)) @ corrections
    state = kept[..., -1:, :] * state + corrections.mT @ (fading[..., -1:, :].mT * key)
    return output, state


def _unit_lower_inverse(matrix: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """(I + the part of `matrix` below its diagonal)^-1, block by block."""
    rows, columns = index[:, None], index
    inverse, size = (rows == columns).float(), 1
    while size < len(index):
        joins = (rows // size % 2 == 1) & (rows // size == columns // size + 1)
        inverse = inverse - inverse @ matrix.masked_fill(~joins, 0) @ inverse
        size *= 2
    return inverse
