"""A simulated Ascend 910B. Importing `torch_npu` from `SITE` installs it.

It is a real torch device over host memory. It fills fresh memory with NaN, and refuses
float64, calls that mix devices, and plain operators that the vendor's sources lack.
The vendor's own are emulated, with the real wheel's schemas and the documented limits.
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


counts = Counter()
"""The vendor's operators by name, and strictness.py's counts of slow work."""
