"""What a card's driver answers."""

import ctypes
import importlib.machinery
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch


def install(card):
    """Call it before vLLM resolves its platform."""
    _load_empty_libcuda()
    torch.cuda._device_count_nvml = torch.cuda._device_count_amdsmi = lambda: 4
    torch.cuda.is_available = lambda: False  # or torch would look for the card itself
    (_amd if card.is_amd else _nvidia)(card)
    torch.ops._C_cuda_utils.get_max_shared_memory_per_block_device_attribute = (
        lambda device: card.shared_memory_kib << 10
    )


def _load_empty_libcuda():
    """With it vLLM's real extensions load, and declare their operators."""
    names = ("cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled")
    names += ("cuDriverGetVersion",)
    source = "".join(f"int {name}() {{ return 100; }}" for name in names)  # no device
    with tempfile.NamedTemporaryFile() as library:
        command = ["gcc", "-xc", "-", "-shared", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(
            [*command, "-o", library.name], input=source.encode(), check=True
        )
        ctypes.CDLL(library.name)


def module(name, **attributes):
    sys.modules[name] = made = types.ModuleType(name)
    made.__spec__ = importlib.machinery.ModuleSpec(name, None)
    vars(made).update(attributes)


def _nvidia(card):
    from vllm.third_party import pynvml as nvml

    capability = divmod(int(card.architecture[3:]), 10)
    vars(nvml).update(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 4,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda index: f"GPU-{index}",
        nvmlDeviceGetName=lambda _: card.name,
        nvmlDeviceGetCudaComputeCapability=lambda _: capability,
        nvmlDeviceGetMemoryInfo=lambda _: types.SimpleNamespace(
            total=card.memory_gib << 30
        ),
    )
    torch.cuda.get_device_capability = lambda device=None: capability


def _amd(card):
    asic = {
        "target_graphics_version": card.architecture,
        "device_id": "0x0000",
        "market_name": card.name,
    }
    module(
        "amdsmi",
        AmdSmiException=OSError,
        AmdSmiMemoryType=types.SimpleNamespace(VRAM=0),
        amdsmi_init=lambda: None,
        amdsmi_shut_down=lambda: None,
        amdsmi_get_processor_handles=lambda: [0, 1, 2, 3],
        amdsmi_get_gpu_asic_info=lambda _: asic,
        amdsmi_get_gpu_memory_total=lambda *_: card.memory_gib << 30,
        amdsmi_get_gpu_device_uuid=str,
        amdsmi_topo_get_link_type=None,
        amdsmi_topo_get_numa_node_number=lambda _: 0,
    )
    import vllm._C_stable_libtorch  # noqa: F401

    module("vllm._C")
    module("vllm._rocm_C")
    torch.version.hip, torch.version.cuda = "7.2.0", None
    import rocm_plugin.detection

    rocm_plugin.detection.COMPUTE_DEVICE = Path("/dev/null")
