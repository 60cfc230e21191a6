"""Tables of cases that every implementation of an operation must pass.

An operation is a module with a `checks(device)` function, listed in `OPERATIONS`.
"""

from platform_plugins.kernels.conformance import attention
from platform_plugins.kernels.conformance.attention import check_attention

OPERATIONS = (attention,)

__all__ = ["OPERATIONS", "check_attention"]
