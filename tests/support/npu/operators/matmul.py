"""The weight-only and grouped matmuls, as op-plugin documents them for Atlas A2.

The documents give no widths for the arithmetic. Here each weight is rounded to x's
type, as the cube unit's inputs must be, and sums are float32.
"""

import torch

from tests.support.npu.operators import operator, require

HALVES = (torch.float16, torch.bfloat16)
MAX_SIDE = 65535
SHIFTS = tuple(range(0, 32, 4))


def is_transposed(tensor):
    return not tensor.is_contiguous() and tensor.mT.is_contiguous()


def require_dense(name, tensor):
    require(tensor.numel() > 0, f"{name} is empty")
    require(
        tensor.is_contiguous() or (tensor.ndim > 1 and is_transposed(tensor)),
        f"{name} must be contiguous, or the transpose of a contiguous tensor",
    )


def require_unset(**arguments):
    for name, value in arguments.items():
        require(value is None, f"{name} is not emulated")


def integers(weight):
    """int8 as it is. An int32 holds eight signed int4 along the axis of stride 1."""
    require(
        weight.dtype in (torch.int8, torch.int32),
        f"a quantized weight must be int8 or int32, not {weight.dtype}",
    )
    if weight.dtype == torch.int8:
        return weight
    if is_transposed(weight):
        return integers(weight.mT).mT
    # aclnn_weight_quant_batch_matmul_v2.cpp retypes it to int4 and keeps its offset.
    weight = weight.as_strided(
        weight.shape, weight.stride(), weight.storage_offset() // 8
    )
    nibbles = [((weight << (28 - shift)) >> 28).to(torch.int8) for shift in SHIFTS]
    return torch.stack(nibbles, dim=-1).flatten(-2)


def antiquant(codes, scale, offset, group_size):
    """codes: [K, N]. scale and offset: [groups, N or 1]."""
    group = torch.arange(len(codes)) // group_size
    values = codes.float()
    if offset is not None:
        values += offset[group]
    return values.mul_(scale[group]).to(scale.dtype)


def require_antiquant(x, scale, offset):
    require(x.dtype in HALVES, f"x must be float16 or bfloat16, not {x.dtype}")
    require(scale.dtype == x.dtype, "antiquant_scale must have x's dtype")
    require_dense("antiquant_scale", scale)
    if offset is not None:
        require(offset.dtype == x.dtype, "antiquant_offset must have x's dtype")
        require(offset.shape == scale.shape, "offset and scale differ in shape")
        require_dense("antiquant_offset", offset)


@operator("npu_convert_weight_to_int4pack")
def convert_weight_to_int4pack(weight, inner_k_tiles):
    require(weight.dtype == torch.int32, "weight must be int32")
    require(weight.ndim == 2 and weight.numel() > 0, "weight must be a matrix")
    require(weight.is_contiguous(), "weight must be contiguous")
    require(weight.shape[1] % 8 == 0, "the last dimension must be a multiple of 8")
    require(weight.min() >= -8 and weight.max() <= 7, "values must be in [-8, 7]")
    return sum((weight[:, i::8] & 15) << shift for i, shift in enumerate(SHIFTS))


@operator("npu_weight_quant_batchmatmul")
def weight_quant_batchmatmul(
    x,
    weight,
    antiquant_scale,
    antiquant_offset,
    quant_scale,
    quant_offset,
    bias,
    antiquant_group_size,
    inner_precise,
    weight_dtype,
):
    require_unset(
        quant_scale=quant_scale, quant_offset=quant_offset, weight_dtype=weight_dtype
    )
    require(x.ndim == weight.ndim == 2, "x and weight must have two dimensions")
    require_dense("x", x)
    require_dense("weight", weight)
    require_antiquant(x, antiquant_scale, antiquant_offset)
    require(inner_precise == 0, "inner_precise 1 is for FRACTAL_NZ weights only")
    codes = integers(weight)
    k, n = codes.shape
    require(x.shape[1] == k, f"x has K = {x.shape[1]} and weight has K = {k}")
    require(max(k, n) <= MAX_SIDE, f"K = {k} and N = {n} must be at most {MAX_SIDE}")
    require(len(x) <= MAX_SIDE or not is_transposed(x), "a transposed x is too tall")
    if size := antiquant_group_size:
        require(
            size % 32 == 0 and 32 <= size < k,
            f"antiquant_group_size {size} is not a multiple of 32 in [32, K - 1]",
        )
        shapes = [(-(-k // size), n)]
    else:
        shapes = [(1, n), (n,), (1, 1), (1,)]
    require(
        antiquant_scale.shape in shapes,
        f"antiquant_scale has shape {tuple(antiquant_scale.shape)}, not {shapes[0]}",
    )
    scale = torch.atleast_2d(antiquant_scale)
    offset = None if antiquant_offset is None else torch.atleast_2d(antiquant_offset)
    sums = x.float() @ antiquant(codes, scale, offset, size or k).float()
    if bias is not None:
        wanted = torch.float32 if x.dtype == torch.bfloat16 else torch.float16
        require(bias.dtype == wanted, f"bias must be {wanted} when x is {x.dtype}")
        require(bias.shape in ((n,), (1, n)), f"bias must have {n} values")
        require(bias.is_contiguous(), "bias must be contiguous")
        sums += bias
    return sums.to(x.dtype)


def only(name, tensors):
    require(tensors is not None and len(tensors) == 1, f"{name} must hold one tensor")
    return tensors[0]


def group_ends(group_list, group_list_type, num_groups, num_rows):
    require(isinstance(group_list, torch.Tensor), "group_list must be a tensor")
    require(group_list.dtype == torch.int64, "group_list must be int64")
    require(group_list.shape == (num_groups,), "group_list needs one entry an expert")
    require(num_groups <= 1024, "there can be at most 1024 groups")
    require(group_list_type in (0, 1), "group_list_type must be 0 or 1")
    require(group_list_type == 0 or num_groups > 1, "counts need two groups or more")
    ends = [0, *(group_list.cumsum(0) if group_list_type else group_list).tolist()]
    require(ends == sorted(ends), "a group has a negative size")
    require(ends[-1] == num_rows, f"groups cover {ends[-1]} of {num_rows} rows")
    return ends


@operator("npu_grouped_matmul")
def grouped_matmul(
    x,
    weight,
    bias,
    scale,
    offset,
    antiquant_scale,
    antiquant_offset,
    per_token_scale,
    group_list,
    activation_input,
    activation_quant_scale,
    activation_quant_offset,
    split_item,
    group_type,
    group_list_type,
    act_type,
    tuning_config,
    output_dtype,
    x_dtype,
    weight_dtype,
    scale_dtype,
    per_token_scale_dtype,
):
    """The form with one x, one weight and one output, in groups of rows."""
    require_unset(
        bias=bias,
        scale=scale,
        offset=offset,
        per_token_scale=per_token_scale,
        activation_input=activation_input,
        activation_quant_scale=activation_quant_scale,
        activation_quant_offset=activation_quant_offset,
        tuning_config=tuning_config,
        output_dtype=output_dtype,
        x_dtype=x_dtype,
        weight_dtype=weight_dtype,
        scale_dtype=scale_dtype,
        per_token_scale_dtype=per_token_scale_dtype,
    )
    x, weight = only("x", x), only("weight", weight)
    require(group_type == 0, "group_type must be 0 for one x and one weight")
    require(split_item in (2, 3), "split_item must be 2 or 3 for one output")
    require(not act_type, "only per-token quantization has an activation")
    require(x.ndim == 2 and weight.ndim == 3, "x must be 2-D and weight 3-D")
    require(x.numel() > 0 and x.is_contiguous(), "x must be contiguous and not empty")
    require_dense("weight", weight)
    quantized = not weight.is_floating_point()
    matrices = integers(weight) if quantized else weight
    num_groups, k, n = matrices.shape
    require(x.shape[1] == k, f"x has K = {x.shape[1]} and weight has K = {k}")
    inner = k if is_transposed(weight) else max(k, n)
    require(inner <= MAX_SIDE, f"a last dimension of {inner} is above {MAX_SIDE}")
    ends = group_ends(group_list, group_list_type, num_groups, len(x))
    if quantized:
        # Unlike the dense operator's, the table of types has no row without offsets.
        scales = only("antiquant_scale", antiquant_scale)
        offsets = only("antiquant_offset", antiquant_offset)
        require_antiquant(x, scales, offsets)
        if scales.ndim == 2:
            scales, offsets = scales[:, None], offsets[:, None]
        else:
            require(weight.dtype == torch.int32, "int8 weights are per channel only")
        require(
            scales.ndim == 3 and scales.shape[::2] == (num_groups, n),
            "antiquant_scale must be [experts, N] or [experts, groups, N]",
        )
        require(k % scales.shape[1] == 0, "the number of groups must divide K")
    else:
        require(x.dtype in (*HALVES, torch.float32), f"x cannot be {x.dtype}")
        require(weight.dtype == x.dtype, "an unquantized weight must have x's dtype")
        require_unset(
            antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset
        )
    output = x.new_empty(len(x), n)
    for index, matrix in enumerate(matrices):
        rows = slice(ends[index], ends[index + 1])
        if rows.start == rows.stop:
            continue
        if quantized:
            size = k // scales.shape[1]
            matrix = antiquant(matrix, scales[index], offsets[index], size)
        output[rows] = x[rows].float() @ matrix.float()
    return [output]
