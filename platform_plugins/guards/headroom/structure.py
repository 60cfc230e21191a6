"""Finds a model's sites.

It goes by the order and widths of the layers' calls, not by their names, so it is a
guess. A plan is kept only if the model then behaves as the guess predicts.
"""

from collections.abc import Sequence

from vllm.model_executor.layers.linear import RowParallelLinear

from platform_plugins.guards.shared.sites import STREAM, Role, Structure, Value
from platform_plugins.guards.shared.tracing import Call, Kind


def read_structure(
    calls: Sequence[Call], hidden_size: int, ends_model: bool, move_cache: bool
) -> Structure:
    """`ends_model` is false for all but the last stage of a pipeline. Without
    `move_cache`, keys and values stay as they are."""
    roles = [Role.unmoved(call) for call in calls]
    kinds = [call.layer.kind for call in calls]

    def on_stream(i: int) -> bool:
        """Whether the call is a norm of the whole hidden state, and not of Q or K."""
        if i >= len(calls) or kinds[i] is not Kind.NORM:
            return False
        following = next((kind for kind in kinds[i:] if kind is not Kind.NORM), None)
        return calls[i].input_width == hidden_size and following is not Kind.ATTENTION

    for i, (call, role) in enumerate(zip(calls, roles, strict=True)):
        name, last = call.layer.name, i + 1 == len(calls)
        if on_stream(i) and role.inputs[0].site is None:
            role.inputs = [Value(STREAM)] * len(role.inputs)
            role.outputs[1:] = [Value(STREAM)] * len(role.outputs[1:])  # the residual
        elif kinds[i] is Kind.EXPERTS:
            role.outputs = [Value(f"{name}.inner")] * len(role.outputs)
        elif kinds[i] is Kind.LINEAR and call.output_widths == [hidden_size]:
            if not role.inputs:  # it takes quantized activations
                continue
            ends_block = on_stream(i + 1) or last
            if not (ends_block or isinstance(call.layer.base, RowParallelLinear)):
                continue
            role.outputs = [Value(STREAM)]
            ends_stage = i + 2 == len(calls) and not ends_model
            if on_stream(i + 1) and (on_stream(i + 2) or ends_stage):
                # Gemma and GLM-4 norm a block's output before adding it.
                role.outputs = roles[i + 1].inputs = [Value(f"{name}.output")]
                roles[i + 1].outputs = [Value(STREAM)]
            if i and kinds[i - 1] is not Kind.ATTENTION:
                _read_gated_product(roles[:i], role, call.input_width)
            elif i and move_cache and not calls[i - 1].layer.is_latent:
                _read_attention(roles[: i - 1], roles[i - 1], role)
    return {role.layer: role for role in roles}


def _take_last(roles: list[Role], kind: Kind) -> list[Role]:
    taken: list[Role] = []
    while roles and roles[-1].layer.kind is kind:
        taken.insert(0, roles.pop())
    return taken


def _shards(linears: Sequence[Role]) -> list[tuple[Role, int]]:
    return [(role, i) for role in linears for i in range(len(role.outputs))]


def _read_gated_product(before: list[Role], down: Role, width: int) -> None:
    shards = _shards(_take_last(before, Kind.LINEAR))[-2:]
    if [role.output_widths[i] for role, i in shards] == [width, width]:
        up, index = shards[1]
        up.outputs[index] = down.inputs[0] = Value(f"{down.layer.name}.input")


def _read_attention(before: list[Role], attention: Role, output: Role) -> None:
    norms: list[Role] = []
    projections: list[Role] = []
    # Transformers norms Q before it projects K.
    while before and len(_shards(projections)) < 3:
        norms += _take_last(before, Kind.NORM)[::-1]
        if not before or before[-1].layer.kind is not Kind.LINEAR:
            return
        projections.insert(0, before.pop())
    if len(shards := _shards(projections)) != 3 or len(attention.inputs) != 3:
        return
    prefix = output.layer.name.rpartition(".")[0]
    query, key = Value(f"{prefix}.query"), Value(f"{prefix}.key")
    value = Value(f"{output.layer.name}.input")
    if len(norms) == 2:  # each norm takes its own factor out again
        norms[1].inputs, norms[0].inputs = [query], [key]
    elif not norms:
        query, key = Value(query.site, key.site), Value(key.site, query.site)
        attention.inputs[:2] = query, key
    else:
        return
    attention.inputs[2] = attention.outputs[0] = output.inputs[0] = value
    for (role, index), moved in zip(shards, (query, key, value), strict=True):
        role.outputs[index] = moved
