"""A simulated Ascend 910B. Importing `torch_npu` from `SITE` installs it.

It is a real torch device over host memory. It fills fresh memory with NaN, and refuses
float64 and calls that mix devices. The vendor's operators are emulated, with the real
wheel's schemas and the documented limits.
"""

from collections import Counter
from pathlib import Path

SITE = Path(__file__).with_name("site")
DELAY_VARIABLE = "SIMULATED_NPU_DELAYS_LAUNCHES"

CARD = "910b"
ENVIRONMENT = {
    "PYTHONPATH": f"{SITE}:{Path(__file__).parents[3]}",
    "VLLM_PLATFORM_HARDWARE": "ascend",
    "OMP_NUM_THREADS": "1",  # its operators are too small to share
    DELAY_VARIABLE: "1",
}


class _Counts(Counter):
    """Launches by operator, and "device_to_host": copies, and reads that wait."""

    def __missing__(self, name):
        from tests.support.npu.memory import variable

        return variable(name).value if name == "device_to_host" else 0

    def clear(self):
        from tests.support.npu.memory import variable

        super().clear()
        variable("device_to_host").value = 0


counts = _Counts()
