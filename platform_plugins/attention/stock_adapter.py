"""Any of vLLM's attention backends, as an implementation for the conformance table.

It goes through the backend's own cache layout, cache write and metadata.
"""

import tempfile
from functools import cache, partial
from typing import Any

import torch
from transformers import LlamaConfig
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1 import kv_cache_interface
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import utils

from platform_plugins.kernels.conformance.attention import Implementation
from platform_plugins.kernels.conformance.attention_inputs import Inputs
from platform_plugins.kernels.conformance.runner import Unsupported
from platform_plugins.kernels.conformance.timing import Launch

_LAYER = "model.layers.0.attention"


def adapt(backend: Any) -> Implementation:
    prepare = partial(_prepare, backend)
    return Implementation(backend.get_name(), prepare, capturable=False, is_stock=True)


def _prepare(backend: Any, inputs: Inputs, output: torch.Tensor) -> Launch:
    query, (_, num_kv_heads, block_size, _) = inputs.query, inputs.kv_cache.shape
    _, num_heads, head_size = query.shape
    refusals = {
        "a float8 cache": inputs.kv_cache.dtype != query.dtype,
        "a cache of over 2 GiB": inputs.kv_cache.untyped_storage().nbytes() > 2**31,
        "this dtype": not backend.supports_dtype(query.dtype),
        "this head size": not backend.supports_head_size(head_size),
        "this block size": not backend.supports_block_size(block_size),
        "sinks": inputs.sinks is not None and not backend.supports_sink(),
    }
    if refused := [name for name, holds in refusals.items() if holds]:
        raise Unsupported(f"not tried with {refused[0]}")
    if backend.get_name() == "ROCM_ATTN" and (why := _spared_rocm_attn(inputs)):
        raise Unsupported(f"cannot arise in serving: {why}")

    config = _config(num_heads, num_kv_heads, head_size, block_size, query.dtype)
    config.compilation_config.static_forward_context.clear()
    layout = utils.get_supported_kv_cache_layouts([backend])[0]
    utils.record_kv_cache_layout(config.cache_config, layout.name)
    with set_current_vllm_config(config), set_default_torch_dtype(query.dtype):
        slopes, sinks = inputs.alibi_slopes, inputs.sinks
        if sinks is not None and backend.get_name() == "FLASH_ATTN":
            sinks = sinks.to(query.dtype)  # it takes no other type
        with query.device:
            layer = Attention(
                num_heads,
                head_size,
                inputs.scale,
                num_kv_heads,
                alibi_slopes=None if slopes is None else slopes.tolist(),
                cache_config=config.cache_config,
                logits_soft_cap=inputs.soft_cap,
                per_layer_sliding_window=inputs.sliding_window,
                prefix=_LAYER,
                attn_backend=backend,
                **({} if sinks is None else {"sinks": sinks}),
            )
        spec = backend.customize_spec(layer.get_kv_cache_config(config).spec)
        common = _metadata(inputs)
        builder = backend.get_builder_cls()(spec, [_LAYER], config, query.device)
        metadata = builder.build(0, common)

    keys, values = inputs.kv_cache.transpose(1, 2).flatten(0, 1).chunk(2, dim=-1)
    keys, values = keys.contiguous(), values.contiguous()  # as its Triton write assumes
    cache = _empty_cache(spec, layout, len(inputs.kv_cache), query.device)
    every_slot = torch.arange(len(keys), device=query.device)
    layer.impl.do_kv_cache_update(layer, keys, values, cache, every_slot)
    new = keys[common.slot_mapping], values[common.slot_mapping]
    return partial(layer.impl.forward, layer, query, *new, cache, metadata, output)


def _spared_rocm_attn(inputs: Inputs) -> str | None:
    """Why vLLM's or our choices keep this input from it, which it would get wrong."""
    if inputs.soft_cap:
        return "a model with a soft cap gets TRITON_ATTN"
    if inputs.sliding_window and inputs.kv_cache[0].isnan().any():
        return "behind a window it reads only block 0, which vLLM keeps at zero"
    if inputs.query[: int(inputs.query_start_loc[-1])].isnan().any():
        return "float16, in which a query can overflow, gets TRITON_ATTN"
    return None


@cache
def _config(
    num_heads: int, num_kv_heads: int, head_size: int, block: int, dtype: torch.dtype
) -> VllmConfig:
    """Builders read their sizes from a model's config."""
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(
            architectures=["LlamaForCausalLM"],
            hidden_size=num_heads * head_size,
            num_attention_heads=num_heads,
            num_key_value_heads=num_kv_heads,
            max_position_embeddings=1 << 17,
        ).save_pretrained(folder)
        return EngineArgs(
            model=folder,
            dtype=dtype,
            block_size=block,
            skip_tokenizer_init=True,
            enforce_eager=True,
        ).create_engine_config()


def _metadata(inputs: Inputs) -> CommonAttentionMetadata:
    lengths, slots = inputs.seq_lens.cpu(), inputs.slots()
    return CommonAttentionMetadata(
        query_start_loc=inputs.query_start_loc,
        query_start_loc_cpu=inputs.query_start_loc.cpu(),
        seq_lens=inputs.seq_lens,
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(lengths),
        num_actual_tokens=len(slots),
        max_query_len=inputs.max_query_len,
        max_seq_len=int(lengths.max()),
        block_table_tensor=inputs.block_table,
        slot_mapping=slots.to(inputs.query.device),
    )


def _empty_cache(
    spec: Any, layout: Any, num_blocks: int, device: torch.device
) -> torch.Tensor:
    shape = kv_cache_interface.compute_layer_kv_cache_shape_bytes(spec, num_blocks)
    strides = kv_cache_interface.compute_layout_strides(spec, num_blocks, 1, layout)
    raw = torch.empty_strided(shape, strides[1:], dtype=torch.int8, device=device)
    return raw.view(spec.dtype)
