"""Gemma 4's sites. Its blocks branch, so the order of their calls does not show them.

Every branch ends in a norm, which takes the branch's factor out again.
"""

import re
from collections.abc import Sequence

from platform_plugins.guards.shared.sites import STREAM, Role, Structure, Value
from platform_plugins.guards.shared.tracing import Call, Kind

_IN_BLOCK = re.compile(r"(.*\.layers\.\d+)\.(.*)")
_Moves = dict[str, tuple[list[Value], list[Value]]]


def is_gemma4(model_type: str) -> bool:
    return model_type.startswith("gemma4")


def read_structure(calls: Sequence[Call]) -> Structure:
    has_experts = any(call.layer.kind is Kind.EXPERTS for call in calls)
    roles = {}
    for call in calls:
        role = roles[call.layer] = Role.unmoved(call)
        if match := _IN_BLOCK.fullmatch(call.layer.name):
            moves, name = _in_block(match[1], has_experts), match[2]
        else:
            prefix, _, name = call.layer.name.rpartition(".")
            moves = _outside_blocks(prefix)
        if name in moves:
            inputs, outputs = moves[name]
            role.inputs[: len(inputs)] = inputs[: len(role.inputs)]
            role.outputs[: len(outputs)] = outputs[: len(role.outputs)]
        if call.layer.kind is Kind.EXPERTS:
            role.joins = role.outputs[0]
    return roles


def _outside_blocks(prefix: str) -> _Moves:
    projected = Value(f"{prefix}.per_layer_model_projection.output")
    return {
        "per_layer_model_projection": ([], [projected]),
        "per_layer_projection_norm": ([projected], []),
        "norm": ([Value(STREAM)] * 2, [Value(), Value(STREAM)]),
    }


def _in_block(block: str, has_experts: bool) -> _Moves:
    def site(name: str) -> Value:
        return Value(f"{block}.{name}")

    stream = Value(STREAM)
    query, key, value = (site(f"self_attn.{n}") for n in ("query", "key", "value"))
    attended, per_layer = site("self_attn.o_proj.output"), site("per_layer.output")
    product, dense = site("mlp.down_proj.input"), site("mlp.down_proj.output")
    routed = site("experts.inner")
    both = site("feedforward.output") if has_experts else dense
    return {
        "input_layernorm": ([stream], []),
        "self_attn.qkv_proj": ([], [query, key, value]),
        "self_attn.q_proj": ([], [query]),
        "self_attn.q_norm": ([query], []),
        "self_attn.k_norm": ([key], []),
        "self_attn.v_norm": ([value], []),
        "self_attn.o_proj": ([], [attended]),
        "post_attention_layernorm": ([attended], [stream]),
        "pre_feedforward_layernorm": ([stream, stream], [Value(), stream]),
        "mlp.gate_up_proj": ([], [Value(), product]),
        "mlp.down_proj": ([product], [dense]),
        "post_feedforward_layernorm_1": ([dense], [both]),
        "pre_feedforward_layernorm_2": ([stream], []),
        "router.norm": ([stream], []),
        "experts": ([], [routed]),
        "post_feedforward_layernorm_2": ([routed], [both]),
        "post_feedforward_layernorm": ([both], [stream]),
        "per_layer_input_gate": ([stream], []),
        "per_layer_projection": ([], [per_layer]),
        "post_per_layer_input_norm": ([per_layer], [stream]),
    }
