"""The fused norms, rotary and SwiGLU, as op-plugin documents them for Atlas A2.

The documents give no widths for the arithmetic. Here it is float32, narrowed once.
"""

import torch

from tests.support.npu.operators import operator, require

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def require_input(x, min_dims, max_dims):
    require(x.dtype in FLOATS, f"the input cannot be {x.dtype}")
    require(
        min_dims <= x.ndim <= max_dims,
        f"the input must have {min_dims} to {max_dims} dimensions, not {x.ndim}",
    )


def normalize(x, gamma, epsilon):
    require(
        gamma.ndim > 0 and gamma.shape == x.shape[-gamma.ndim :],
        "gamma must have the shape of the input's last dimensions",
    )
    axes = tuple(range(-gamma.ndim, 0))
    rstd = (x.square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma.float()).contiguous(), rstd


@operator("npu_rms_norm")
def rms_norm(self, gamma, epsilon):
    require_input(self, 2, 8)
    require(
        gamma.dtype in (self.dtype, torch.float32),
        "gamma must have the input's dtype or float32",
    )
    y, rstd = normalize(self.float(), gamma, epsilon)
    return y.to(self.dtype), rstd


@operator("npu_add_rms_norm")
def add_rms_norm(x1, x2, gamma, epsilon):
    require_input(x1, 1, 8)
    require(x1.numel() > 0, "x1 is empty")
    require((x2.shape, x2.dtype) == (x1.shape, x1.dtype), "x2 must be like x1")
    require(gamma.dtype == x1.dtype, "gamma must have x1's dtype")
    total = (x1.float() + x2.float()).contiguous()
    y, rstd = normalize(total, gamma, epsilon)
    return y.to(x1.dtype), rstd, total.to(x1.dtype)


@operator("npu_swiglu")
def swiglu(self, dim):
    require_input(self, 1, 8)
    require(self.numel() > 0, "the input is empty")
    require(self.is_contiguous(), "the input must be contiguous")
    require(-self.ndim <= dim < self.ndim, f"there is no dimension {dim}")
    require(self.shape[dim] % 2 == 0, "the split dimension must be even")
    a, b = self.float().chunk(2, dim)
    return (a * a.sigmoid() * b).to(self.dtype)


def rotary_layouts(shape, interleave):
    """(batches, heads, the shapes that cos and sin may have) for each reading."""
    if len(shape) == 3:
        t, n, d = shape
        return [(1, n, [(t, 1, d)] if interleave else [(t, 1, d), shape])]  # TND
    i, j, k, d = shape
    layouts = [
        (i, j, [(1, 1, k, d), (i, 1, k, d), shape]),  # BNSD
        (i, k, [(1, j, 1, d), (i, j, 1, d), shape]),  # BSND
        (j, k, [(i, 1, 1, d), (i, j, 1, d), shape]),  # SBND
    ]
    return [(b, n, shapes[:1] if interleave else shapes) for b, n, shapes in layouts]


@operator("npu_rotary_mul")
def rotary_mul(self, r1, r2, rotary_mode, rotate):
    require(rotate is None, "rotate is not emulated")
    require(rotary_mode in ("half", "interleave"), f"no rotary_mode {rotary_mode!r}")
    for tensor in (self, r1, r2):
        require_input(tensor, 3, 4)
    require(self.numel() > 0, "the input is empty")
    size, interleave = self.shape[-1], rotary_mode == "interleave"
    require(size % 2 == 0 and size < 896, f"D = {size} must be even and under 896")
    require(
        r1.shape == r2.shape
        and any(
            r1.shape in shapes and (b * n if interleave else max(b, n)) < 1000
            for b, n, shapes in rotary_layouts(tuple(self.shape), interleave)
        ),
        f"no layout has input {tuple(self.shape)} with r1 and r2 {tuple(r1.shape)}",
    )
    require(
        not (r1.abs() > 1).any() and not (r2.abs() > 1).any(),
        "r1 and r2 must be in [-1, 1]",
    )
    x = self.float()
    if interleave:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)
    else:
        turned = torch.cat((-x[..., size // 2 :], x[..., : size // 2]), dim=-1)
    cos, sin = r1.to(self.dtype), r2.to(self.dtype)
    return (x * cos + turned * sin).to(self.dtype).contiguous()


@operator("npu_mrope")
def mrope(positions, query, key, table, head_size, *, mrope_section, **modes):
    require(positions.ndim == 1 and not any(mrope_section), "M-RoPE is not emulated")
    require(positions.dtype in (torch.int32, torch.int64), "positions must be integers")
    require(query.dtype == key.dtype == table.dtype, "the inputs must share a dtype")
    for tensor in (query, key, table):
        require_input(tensor, 2, 2)
    size, unit = table.shape[1], 16 if table.dtype == torch.float32 else 32
    require(size % unit == 0, f"the rotary dimension must be a multiple of {unit}")
    require(0 <= positions.min() <= positions.max() < len(table), "no such position")
    cos, sin = table[positions, None].float().chunk(2, dim=-1)
    half = slice(size // 2), slice(size // 2, size)
    interleaved = slice(0, size, 2), slice(1, size, 2)
    first, second = {"half": half, "interleave": interleaved}[modes["rotary_mode"]]

    def turn(x):
        heads = x.float().unflatten(1, (-1, head_size)).clone()
        a, b = heads[..., first].clone(), heads[..., second].clone()
        heads[..., first], heads[..., second] = a * cos - b * sin, b * cos + a * sin
        return heads.flatten(1).to(x.dtype)

    return turn(query), turn(key)


@operator("npu_top_k_top_p")
def top_k_top_p(logits, p, k):
    require(logits.ndim == 2 and logits.is_floating_point(), "logits must be a matrix")
    require(p is not None or k is not None, "p or k is required")
    ordered, order = logits.sort(stable=True)
    if k is not None:
        require(k.dtype == torch.int32, "k must be int32")
        require(k.min() >= 1 and k.max() <= logits.shape[1], "k is out of range")
        kth = ordered.gather(1, logits.shape[1] - k.long()[:, None])
        ordered = ordered.masked_fill(ordered < kth, -torch.inf)
    if p is not None:
        require(p.dtype == logits.dtype, "p must have the logits' dtype")
        dropped = ordered.softmax(-1).cumsum(-1) <= 1 - p[:, None]
        dropped[:, -1] = False
        ordered = ordered.masked_fill(dropped, -torch.inf)
    return torch.empty_like(logits).scatter_(1, order, ordered)
