"""Runs the quantized-matmul cases on a QuantizedGemm."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import util

import torch

from platform_plugins.core_kernels import PORTABLE_GEMM, TRITON_GEMM
from platform_plugins.hardware import Kernel, discover
from platform_plugins.kernels.conformance.compare import TOLERANCES, compare
from platform_plugins.kernels.conformance.gemm_cases import CARD_CASES, CASES, Case
from platform_plugins.kernels.conformance.gemm_inputs import (
    Inputs,
    build_inputs,
    build_weight,
    reference,
)
from platform_plugins.kernels.conformance.runner import (
    Check,
    Mismatch,
    Unsupported,
    Verified,
    run_check,
)
from platform_plugins.kernels.conformance.timing import capture
from platform_plugins.kernels.quantized.code_book_types import CODE_BOOK_TYPES
from platform_plugins.kernels.quantized.gemm import QuantizedGemm
from platform_plugins.kernels.quantized.weight import PackedWeight

GemmLoader = Callable[[], type[QuantizedGemm]]


def checks(device: torch.device) -> Iterator[Check]:
    """The whole table, on each quantized GEMM that the device's hardware declares."""
    for kernel in _declared(device):
        for case in CASES + CARD_CASES if device.type == "cuda" else CASES:
            for dtype in case.dtypes:
                yield make_check(kernel.name, kernel.load, case, dtype, device)


def make_check(
    name: str,
    load: GemmLoader,
    case: Case,
    dtype: torch.dtype,
    device: torch.device,
    *,
    replay: bool = True,
) -> Check:
    verify = partial(
        _verify, load, case, dtype, device, replay and device.type == "cuda"
    )
    return Check("quantized gemm", name, case.name, dtype, device, verify)


def check_gemm(
    gemm_class: type[QuantizedGemm], weight: PackedWeight, dtype: torch.dtype
) -> str | None:
    """Multiplies a small weight of this one's kind. Returns why it failed, if so."""
    per_channel = weight.scales is not None and weight.scales.shape[-1] == 1
    unit = 512 if per_channel else math.lcm(512, weight.group_size)
    # The sample is as ragged as the layer, so that it takes the same code.
    case = Case(
        "load",
        weight.encoding.name,
        out_features=min(weight.out_features, 128 + weight.out_features % 128),
        in_features=min(weight.in_features, unit + weight.in_features % unit),
        group_size=None if per_channel else weight.group_size,
        symmetric=weight.zeros is None,
        scale_dtype=torch.float16 if weight.scales is None else weight.scales.dtype,
        num_experts=weight.num_experts and min(weight.num_experts, 4),
    )
    device = weight.data.device
    # While a model loads, new tensors default to its device.
    with torch.device("cpu"):
        for num_tokens in (4, 40):
            sized = replace(case, num_tokens=num_tokens)
            check = make_check(
                "", lambda: gemm_class, sized, dtype, device, replay=False
            )
            if reason := run_check(check).reason:
                return reason
    return None


def _declared(device: torch.device) -> tuple[Kernel, ...]:
    name = "rocm" if device.type == "cuda" and torch.version.hip else device.type
    if hardware := discover().get(name):
        return hardware.quantized_gemms
    # A checkout that is not installed has no entry points.
    return (TRITON_GEMM, PORTABLE_GEMM) if device.type == "cuda" else (PORTABLE_GEMM,)


def _verify(
    load: GemmLoader, case: Case, dtype: torch.dtype, device: torch.device, replay: bool
) -> Verified:
    on_card = device.type == "cuda"
    if dtype == torch.bfloat16 and on_card and not _has_bfloat16():
        raise Unsupported("the card has no bfloat16")
    gemm_class, weight = load(), build_weight(case)
    if weight.encoding in CODE_BOOK_TYPES and util.find_spec("gguf") is None:
        raise Unsupported("its tables come from the gguf package, which is missing")
    on_device = weight.to(device)
    if objection := gemm_class.objection(on_device, dtype):
        raise Unsupported(objection)
    weight = gemm_class.as_held(weight, dtype)
    inputs = build_inputs(case, dtype, device)
    launch = partial(_run, gemm_class(on_device, dtype), case, inputs)
    output = launch()
    expected = reference(case, weight, inputs)
    error = _compare(output, expected, case, dtype)
    if not gemm_class.repeats_exactly:
        error = max(error, _compare(launch(), expected, case, dtype))
    elif not torch.equal(_bits(output), _bits(launch())):
        raise Mismatch("a second run gave other bits")
    if replay and case.num_tokens:
        outputs = []
        graph = capture([lambda: outputs.append(launch())])
        other = build_inputs(case, dtype, device, seed=1)
        inputs.x.copy_(other.x)
        inputs.ids.copy_(other.ids)
        graph.replay()
        try:
            _compare(outputs[-1], reference(case, weight, inputs), case, dtype)
        except Mismatch as why:
            raise Mismatch(f"replayed from a graph with other inputs: {why}") from why
    return Verified(error, launch)


def _has_bfloat16() -> bool:
    # ROCm emulates it where the chip has none, and vLLM then serves in it.
    return torch.cuda.is_bf16_supported(bool(torch.version.hip))


def _run(gemm: QuantizedGemm, case: Case, inputs: Inputs) -> torch.Tensor:
    if case.lookup:
        return gemm.lookup(inputs.ids)
    if case.num_experts:
        return gemm.forward_experts(inputs.x, inputs.ids)
    return gemm(inputs.x, inputs.bias, case.out_dtype)


def _compare(
    output: torch.Tensor, expected: torch.Tensor, case: Case, dtype: torch.dtype
) -> float:
    if (output.shape, output.dtype) != (expected.shape, case.out_dtype or dtype):
        raise Mismatch(f"returned {output.dtype} of shape {list(output.shape)}")
    if not case.num_tokens:
        return 0.0
    # Weights may be rounded to the activations' type, whatever the output's.
    return compare(output.cpu().double(), expected, TOLERANCES[dtype])


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32)
