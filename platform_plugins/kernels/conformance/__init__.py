"""Tables of cases that every implementation of an operation must pass.

An operation is a module with a `checks(device)` function, listed in `OPERATIONS`.
"""

from platform_plugins.kernels.conformance import attention, gemm, scan
from platform_plugins.kernels.conformance.attention import check_attention
from platform_plugins.kernels.conformance.gemm import check_gemm
from platform_plugins.kernels.conformance.gemm_layer import check_layer

OPERATIONS = (attention, gemm, scan)

__all__ = ["OPERATIONS", "check_attention", "check_gemm", "check_layer"]
