"""Multiplies each row by its own expert, with no read from the device."""

import torch
import torch_npu


def multiply_experts(
    x: torch.Tensor,
    expert_ids: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
) -> torch.Tensor:
    """weight: [num_experts, in_features, width]. A row with expert -1 gives zeros."""
    # Integers would be sorted by the chip's slow scalar cores.
    ids = expert_ids.float()
    order = ids.argsort()
    # The groups must cover every row, so those with -1 ride with expert 0.
    experts = torch.arange(len(weight), dtype=torch.float32, device=x.device)
    ends = (ids <= experts[:, None]).sum(dim=1)
    (products,) = torch_npu.npu_grouped_matmul(
        [x.index_select(0, order)],
        [weight],
        antiquant_scale=None if scales is None else [scales],
        antiquant_offset=None if offsets is None else [offsets],
        group_list=ends,
        split_item=2,  # one output tensor
        group_type=0,  # groups of rows
        group_list_type=0,  # cumulative
    )
    products = products.index_select(0, order.float().argsort())
    return products.masked_fill((ids < 0)[:, None], 0)
