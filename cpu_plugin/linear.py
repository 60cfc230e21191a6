"""Runs vLLM's unquantized linear layers on `cpu_plugin.dense`."""

from functools import cache

import torch
import torch.nn.functional as F
from vllm.triton_utils.dispatcher import register_kernels

from cpu_plugin.dense import choose_dense_gemm
from platform_plugins.log import get_logger

logger = get_logger(__name__)


@cache
def register_dense_gemms() -> None:
    # vLLM's own choice calls operators that only its CPU build has.
    stock = "vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm"
    register_kernels({stock: _prepare_layer})


def _prepare_layer(layer: torch.nn.Module, remove_weight: bool) -> None:
    weight = layer.get_parameter("weight").data
    if weight.is_meta or weight.ndim != 2:
        layer.cpu_linear = F.linear  # type: ignore[assignment]
        return
    gemm = choose_dense_gemm(weight)
    _log_choice(gemm.name, weight.dtype)
    layer.cpu_linear = lambda x, _weight, bias: gemm(x, bias)  # type: ignore[assignment]
    if remove_weight:
        layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)


@cache
def _log_choice(name: str, dtype: torch.dtype) -> None:
    logger.info("Matmuls in %s run on %s: the fastest that fits this CPU.", dtype, name)
