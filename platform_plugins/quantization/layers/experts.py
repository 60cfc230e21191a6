"""vLLM's mixture-of-experts layers, on packed weights of any format."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import (
    FusedMoEMethodBase,
)
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from platform_plugins.host import host
from platform_plugins.kernels.quantized.weight import PackedWeight, stack_experts
from platform_plugins.quantization.formats.base import (
    CheckpointError,
    FloatFormat,
    WeightFormat,
    expect,
)
from platform_plugins.quantization.layers.collector import (
    Collector,
    add_placeholders,
    naming,
    split_input,
)
from platform_plugins.quantization.layers.matmul import hold

# vLLM's shard ids.
GATE, UP, DOWN = "w1", "w3", "w2"

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
_CLAMPED = "swigluoai"


def projection_names(layer: Any) -> dict[str, str]:
    """What the checkpoint calls each shard."""
    return {
        GATE: layer.ckpt_gate_proj_name,
        UP: layer.ckpt_up_proj_name,
        DOWN: layer.ckpt_down_proj_name,
    }


class PackedExpertsMethod(FusedMoEMethodBase):
    up_factor = 1.0
    """Multiplies the up projections, and so the result. Headroom sets it."""

    def __init__(
        self, formats: WeightFormat | Mapping[str, WeightFormat], moe: Any
    ) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        if isinstance(formats, WeightFormat):
            formats = dict.fromkeys((GATE, UP, DOWN), formats)
        self._formats, self._as_result = formats, host().experts_result

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        _refuse_unsupported(layer)
        self._dtype = params_dtype
        self._num_experts = num_experts
        self._hidden_size = hidden_size
        self._local_size = intermediate_size_per_partition
        self._collector = Collector()
        self._loaded: dict[tuple[int, str], PackedWeight] = {}
        load = partial(self._load, layer)
        add_placeholders(layer, [self._formats[GATE], self._formats[UP]], load, "w13_")
        add_placeholders(layer, [self._formats[DOWN]], load, "w2_")
        sizes = {"w13_bias": 2 * self._local_size, "w2_bias": hidden_size}
        for name, size in sizes.items() if self.moe.has_bias else ():
            zeros = torch.zeros(num_experts, size, dtype=params_dtype)
            bias = torch.nn.Parameter(zeros, requires_grad=False)
            bias.weight_loader = partial(load, "bias")  # type: ignore[attr-defined]
            layer.register_parameter(name, bias)

    def _load(
        self,
        layer: Any,
        name: str,
        param: Any,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        if loaded_weight.ndim == 3:  # Llama 4 hands over all of this rank's at once
            for each, weight in enumerate(loaded_weight, expert_id):
                self._load(layer, name, param, weight, weight_name, shard_id, each)
            return True
        local_id = layer.expert_map_manager.map_global_to_local(expert_id)
        if local_id == -1:  # expert parallel gave it to another rank
            return False
        rank, ranks, size = self.moe.tp_rank, self.moe.tp_size, self._local_size
        shape = (size * ranks, self._hidden_size)
        key = (local_id, shard_id)
        with naming(
            f"{layer.layer_name}.{expert_id}.{projection_names(layer)[shard_id]}"
        ):
            if name == "bias":
                self._load_bias(param.data[local_id], loaded_weight, shard_id)
                return True
            whole = self._collector.add(
                key,
                self._formats[shard_id],
                name,
                loaded_weight,
                shape[::-1] if shard_id == DOWN else shape,
            )
            if whole is None:
                return True
            if shard_id != DOWN:
                ours = whole.rows(slice(rank * size, (rank + 1) * size))
            elif ranks > 1 and whole.input_order is not None:
                raise CheckpointError(
                    "act-order spreads each group over all ranks of tensor parallel. "
                    "Add --enable-expert-parallel"
                )
            else:
                ours = split_input(whole, rank, ranks)
        self._loaded[key] = self._collector.keep(ours)
        if hasattr(layer, "packed_down") and len(self._loaded) == 3 * self._num_experts:
            self.process_weights_after_loading(layer)  # no reload is sure to call it
        return True

    def _load_bias(self, ours: torch.Tensor, whole: torch.Tensor, shard: str) -> None:
        rank, ranks = self.moe.tp_rank, self.moe.tp_size
        size = self._hidden_size if shard == DOWN else self._local_size * ranks
        expect({"bias": whole}, "bias", (size,), (whole.dtype,))
        if shard == DOWN:
            ours.copy_(whole * (rank == 0))  # the ranks' results are added
        else:
            ours.chunk(2)[shard == UP].copy_(whole.chunk(ranks)[rank])

    @property
    def is_half_loaded(self) -> bool:
        return bool(self._loaded) or self._collector.is_waiting

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "packed_down") and not self._loaded:
            return
        gate, up, down = (self._stack(layer, shard) for shard in (GATE, UP, DOWN))
        with naming(layer.layer_name):
            hold(layer, "packed_gate_up", [gate, up], self._dtype)
            hold(layer, "packed_down", [down], self._dtype)

    def _stack(self, layer: Any, shard: str) -> PackedWeight:
        keys = [(expert, shard) for expert in range(self._num_experts)]
        for key in keys:
            if key not in self._loaded:
                with naming(
                    f"{layer.layer_name}.{key[0]}.{projection_names(layer)[shard]}"
                ):
                    raise self._collector.missing(key, self._formats[shard])
        return stack_experts([self._loaded.pop(key) for key in keys])

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's modular kernels read one."""

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        num_tokens, top_k = topk_ids.shape
        expert_ids = topk_ids.flatten()
        if layer.expert_map is not None:
            expert_ids = torch.where(expert_ids < 0, -1, layer.expert_map[expert_ids])
        rows = x[:, None].expand(-1, top_k, -1)
        weights = topk_weights[..., None].float()
        if layer.apply_router_weight_on_input:
            rows, weights = (rows * weights).to(x.dtype), torch.ones_like(weights)

        hidden = self._hidden(layer, rows.flatten(0, 1), expert_ids)
        outputs = layer.packed_down.forward_experts(hidden, expert_ids)
        if self.moe.has_bias:
            outputs = outputs + _rows(layer.w2_bias, expert_ids) * self.up_factor
        outputs = outputs.view(num_tokens, top_k, self._hidden_size)
        return self._as_result((outputs * weights).sum(dim=1).to(x.dtype))

    def _hidden(
        self, layer: Any, rows: torch.Tensor, expert_ids: torch.Tensor
    ) -> torch.Tensor:
        """The gated product, times `up_factor`."""
        is_clamped = layer.activation.value == _CLAMPED
        # No factor passes through a clamp, but nothing overflows behind one either.
        early = 1 if is_clamped else self.up_factor
        rows = rows if early == 1 else rows * early
        gate_up = layer.packed_gate_up.forward_experts(rows, expert_ids)
        if self.moe.has_bias:
            gate_up = gate_up + _rows(layer.w13_bias, expert_ids) * early
        if is_clamped:
            product = _clamped_swiglu(*gate_up.float().chunk(2, dim=-1))
            return (product * self.up_factor).to(rows.dtype)
        gate, up = gate_up.chunk(2, dim=-1)
        gate = gate if early == 1 else gate / early
        return _ACTIVATIONS[layer.activation.value](gate) * up


def _clamped_swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """gpt-oss's, whose constants vLLM fixes too."""
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


def _rows(biases: torch.Tensor, expert_ids: torch.Tensor) -> torch.Tensor:
    """Zeros for another rank's expert."""
    own = biases.index_select(0, expert_ids.clamp(min=0))
    return own.masked_fill((expert_ids < 0)[:, None], 0)


class FloatExpertsMethod(PackedExpertsMethod, UnquantizedFusedMoEMethod):
    """Unquantized experts, for hardware where vLLM has no kernel for them."""

    # The unquantized one pads for a backend of vLLM's, and none was chosen.
    maybe_roundup_sizes = FusedMoEMethodBase.maybe_roundup_sizes

    def __init__(self, moe: Any) -> None:
        super().__init__(FloatFormat(), moe)

    @property
    def is_monolithic(self) -> bool:
        return False

    @property
    def supports_eplb(self) -> bool:
        return False


def unsupported_features(layer: Any) -> list[str]:
    features = {
        f"the {layer.activation.value} activation": layer.activation.value
        not in (*_ACTIVATIONS, _CLAMPED),
        "a SwiGLU limit": layer.swiglu_limit is not None,
    }
    return [name for name, in_use in features.items() if in_use]


def _refuse_unsupported(layer: Any) -> None:
    if used := unsupported_features(layer):
        raise CheckpointError(
            f"Cannot serve {layer.layer_name}: its experts have {' and '.join(used)}. "
            f"Gated experts with {', '.join(_ACTIVATIONS)} or {_CLAMPED} are supported."
        )
