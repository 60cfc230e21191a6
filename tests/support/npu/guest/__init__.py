"""A simulated 910B on which vllm-ascend's real wheel is the platform.

Its Python, its Triton kernels and the vendor's graph compiler are the real ones.
Importing `machine` supplies what they ask of the device.
"""

from tests.support import npu
from tests.support.npu.build import guest_packages

CARD = "vllm-ascend"
MACHINE = f"{__name__}.machine"


def environment():
    return {
        "PYTHONPATH": f"{guest_packages()}:{npu.ENVIRONMENT['PYTHONPATH']}",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        # With no device visible, vLLM keeps the real Triton although it has no driver.
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # so that workers inherit the machine
        "SIMULATED_GUEST": "1",
    }
