"""Runs vLLM's unquantized linear layers on `cpu_plugin.dense`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from vllm.config import CompilationMode, VllmConfig
from vllm.platforms import current_platform
from vllm.triton_utils.dispatcher import register_kernels

from cpu_plugin import HARDWARE
from cpu_plugin.dense import DenseGemm, check_dense_gemm
from platform_plugins.kernel_choice import choose_declared
from platform_plugins.options import options_of

_UNSUPPORTED = "does not take these weights on this CPU"
# torch.compile cannot trace a packed weight, so a compiled model refers to it by index.
_compiled_gemms: list[DenseGemm] = []


@torch.library.custom_op("platform_plugins::cpu_dense_gemm", mutates_args=())
def _dense_gemm(
    x: torch.Tensor, bias: torch.Tensor | None, index: int, out_features: int
) -> torch.Tensor:
    return _compiled_gemms[index](x, bias)


@_dense_gemm.register_fake
def _dense_gemm_shape(
    x: torch.Tensor, bias: torch.Tensor | None, index: int, out_features: int
) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], out_features)


def register_dense_gemms(vllm_config: VllmConfig) -> None:
    stock = "vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm"
    register_kernels({stock: partial(_prepare_layer, vllm_config)})


def _prepare_layer(vllm_config: VllmConfig, layer: Any, remove_weight: bool) -> None:
    weight = layer.weight.data
    if weight.is_meta or weight.ndim != 2:
        layer.cpu_linear = F.linear
        return
    layer.choice, kind = choose_declared(
        f"{str(weight.dtype).removeprefix('torch.')} matmuls",
        current_platform.hardware().dense_gemms or HARDWARE.dense_gemms,
        options_of(vllm_config).gemm_kernel,
        lambda kind: None if kind.supports(weight) else _UNSUPPORTED,
        lambda kind: check_dense_gemm(kind, weight.dtype),
    )
    gemm = kind(weight)
    layer.scale_rows = gemm.scale_rows  # for headroom
    if vllm_config.compilation_config.mode == CompilationMode.NONE:
        layer.cpu_linear = lambda x, _weight, bias: gemm(x, bias)
    else:
        index, size = len(_compiled_gemms), len(weight)
        _compiled_gemms.append(gemm)
        layer.cpu_linear = lambda x, _weight, bias: _dense_gemm(x, bias, index, size)
    if remove_weight:
        layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)
