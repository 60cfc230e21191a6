"""The counter-based random numbers of vLLM's samplers, bit for bit.

PyTorch has little unsigned arithmetic, so MurmurHash3 runs on int32: sums and products
wrap to the same bits, and right shifts are masked to drop the sign.
"""

from functools import lru_cache

import torch
from torch import Tensor

from platform_plugins.kernels.runner.host import on_host

# Starts the hash that supplies the upper half of a float64 draw.
_HIGH_WORD_DOMAIN = 0x9E3779B9
# The largest float32 that keeps every int32 below 1.
_PHILOX_SCALE = (1 - 2.0**-24) * 2.0**-31


def _signed(word: int) -> int:
    return word - (1 << 32) if word >> 31 else word


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """By 8 bits or more."""
    # Ascend shifts only on its scalar cores. The 24 bits that stay fit a float32.
    high = x >> bits if on_host(x) else (x & -(2**bits)).float().mul_(2.0**-bits).int()
    return high.bitwise_and_((1 << (32 - bits)) - 1)


def _rotate_left(x: Tensor, bits: int) -> Tensor:
    return _shift_right(x, 32 - bits).bitwise_or_(x * 2**bits)


def _scramble(words: Tensor) -> Tensor:
    return _rotate_left(words.int() * _signed(0xCC9E2D51), 15).mul_(0x1B873593)


def _stir(rotated: Tensor) -> Tensor:
    return rotated.mul_(5).add_(_signed(0xE6546B64))


@lru_cache(maxsize=4)
def _token_words(vocab_size: int, device: torch.device) -> Tensor:
    # Rotation distributes over xor, so the tokens' share of it is done once.
    return _rotate_left(_scramble(torch.arange(vocab_size, device=device)), 13)


def _murmur3(seed: Tensor, pos: Tensor, token_words: Tensor, domain: int = 0) -> Tensor:
    """`[n, num_token_ids]` int32 hashes of the 16 bytes (seed, pos, token id)."""
    state = torch.full_like(seed, _signed(domain), dtype=torch.int32)
    halves = seed.contiguous().view(torch.int32).view(-1, 2).T
    for word in _scramble(torch.cat((halves, pos.int()[None]))):
        state = _stir(_rotate_left(state ^ word, 13))
    x = _rotate_left(state, 13).unsqueeze(1) ^ token_words
    x = _stir(x).bitwise_xor_(16)
    x.bitwise_xor_(_shift_right(x, 16)).mul_(_signed(0x85EBCA6B))
    x.bitwise_xor_(_shift_right(x, 13)).mul_(_signed(0xC2B2AE35))
    return x.bitwise_xor_(_shift_right(x, 16))


def gumbel_noise(
    seed: Tensor,
    pos: Tensor,
    vocab_size: int,
    use_fp64: bool,
    token_ids: Tensor | slice = slice(None),
) -> Tensor:
    """Finite `[n, num_token_ids]` Gumbel noise for `[n]` int64 seeds and positions."""
    words = _token_words(vocab_size, seed.device)[token_ids]
    bits = _murmur3(seed, pos, words)
    if use_fp64:
        high = _murmur3(seed, pos, words, _HIGH_WORD_DOMAIN).long() & 0xFFFFFFFF
        uniform = ((high << 21) | _shift_right(bits, 11)).double()
        uniform.add_(0.5).mul_(2.0**-53).clamp_(max=1 - 2.0**-53)
        return uniform.log_().neg_().log_().neg_()
    # Each half converts exactly, so the draws near 0, which win, keep all 32 bits.
    high = _shift_right(bits, 16).float()
    uniform = bits.bitwise_and_(0xFFFF).float().add_(0.5).add_(high, alpha=2.0**16)
    uniform.mul_(2.0**-32).clamp_(max=1 - 2.0**-24)
    # log1p(-uniform), which is a dozen times slower than log on a CPU: take the log
    # of the rounded difference, then correct for the rounding.
    rest = 1 - uniform
    correction = uniform.add_(rest - 1).div_(rest)
    return correction.sub_(rest.log_()).log_().neg_()


def philox_uniform(seed: Tensor, pos: Tensor) -> Tensor:
    """`[n]` float32 in (0, 1): Triton's `rand(seed, pos)`, which is Philox-4x32-10.

    Its 32-bit words are held in int64, where the full products fit.
    """
    low = 0xFFFFFFFF
    # Each round treats two halves of the counter alike, so they are stacked.
    zero = torch.zeros_like(seed)
    key = torch.stack((seed, seed >> 32))
    even = torch.stack((pos & low, zero))
    odd = torch.stack((pos >> 32, zero))
    multiplier = torch.stack((zero + 0xCD9E8D57, zero + 0xD2511F53))
    key_step = torch.stack((zero + 0x9E3779B9, zero + 0xBB67AE85))
    for _ in range(10):
        product = even.flip(0).mul_(multiplier)
        even = (product >> 32).bitwise_xor_(odd).bitwise_xor_(key).bitwise_and_(low)
        odd = product
        key += key_step
    word = even[0].int()
    return torch.maximum(word, ~word).clamp_(min=1) * _PHILOX_SCALE
