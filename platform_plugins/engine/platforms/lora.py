"""LoRA in plain torch, with one product for each adapter that a step uses.

vLLM's own copies an adapter's matrices for each token, and its head fails in a dummy
run, which has more rows than requests.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

Tensor = torch.Tensor


class TorchPunicaWrapper(PunicaWrapperCPU):
    """A stack of matrices is [slots, 1, outputs, inputs]."""

    _active: Iterable[int] = ()

    def update_metadata(
        self,
        mapping: LoRAMapping,
        lora_index_to_id: list[int | None],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # For a prefill, vLLM waits for the device to plan kernels that we do not use.
        as_decoding = replace(mapping, is_prefill=False)
        super().update_metadata(as_decoding, lora_index_to_id, *args, **kwargs)
        used = {*mapping.index_mapping, *mapping.prompt_mapping}
        self._active = [
            slot for slot, id_ in enumerate(lora_index_to_id) if id_ in used
        ]

    def _apply_shrink(self, y: Tensor, x: Tensor, stack: Tensor, scale: float) -> None:
        self._multiply(y.view(-1, y.shape[-1]), x, stack, scale, adds=False)

    def _apply_expand(
        self,
        y: Tensor,
        x: Tensor,
        stack: Tensor,
        y_offset: int,
        y_slice_size: int,
        add_inputs: bool = True,
    ) -> None:
        columns = y[:, y_offset : y_offset + y_slice_size]
        self._multiply(columns, x, stack, adds=add_inputs)

    def add_lora_embedding(
        self, y: Tensor, x: Tensor, lora_b_stacked: Tensor, *args: Any, **kwargs: Any
    ) -> None:
        self._multiply(y, x, lora_b_stacked)

    def add_lora_logits(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Tensor,
        lora_b_stacked: Tensor,
        scale: float,
        **kwargs: Any,
    ) -> None:
        slots = self.sampler_indices[: len(x)]
        x, y = x[: len(slots)], y[: len(slots), : lora_b_stacked.shape[2]]
        low = x.new_zeros(len(x), lora_a_stacked.shape[2], dtype=torch.float32)
        self._multiply(low, x, lora_a_stacked, scale, slots=slots)
        self._multiply(y, low, lora_b_stacked, slots=slots)

    def _multiply(
        self,
        y: Tensor,
        x: Tensor,
        stack: Tensor,
        scale: float = 1.0,
        adds: bool = True,
        slots: Tensor | None = None,
    ) -> None:
        slots = self._token_lora_indices[: len(x)] if slots is None else slots
        self._multiply_slots(y, x, stack, slots, scale, adds)

    def _multiply_slots(
        self,
        y: Tensor,
        x: Tensor,
        stack: Tensor,
        slots: Tensor,
        scale: float,
        adds: bool,
    ) -> None:
        """Rows with no adapter stay as they are."""
        # Compiled code would keep the slots of the step that it was traced in.
        for slot in (
            range(len(stack)) if torch.compiler.is_compiling() else self._active
        ):
            product = x.float() @ stack[slot, 0, : y.shape[1]].float().T * scale
            result = product + y if adds else product
            y.copy_(torch.where(slots[:, None] == slot, result.to(y.dtype), y))
