"""What a card's driver and vLLM's compiled extensions answer."""

import importlib.machinery
import sys
import types
from pathlib import Path

import torch


def install_driver(card):
    """Call it before vLLM resolves its platform."""
    _module("vllm._C_stable_libtorch")
    _define_extension_ops()
    torch.cuda._device_count_nvml = torch.cuda._device_count_amdsmi = lambda: 4
    (_amd if card.is_amd else _nvidia)(card)


def _module(name, **attributes):
    sys.modules[name] = module = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    vars(module).update(attributes)
    return module


def _nvidia(card):
    from vllm.third_party import pynvml as nvml

    _module("vllm.vllm_flash_attn._vllm_fa2_C")
    _module("vllm.vllm_flash_attn._vllm_fa3_C")
    capability = divmod(int(card.architecture[3:]), 10)
    vars(nvml).update(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 4,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetName=lambda _: card.name,
        nvmlDeviceGetCudaComputeCapability=lambda _: capability,
        nvmlDeviceGetMemoryInfo=lambda _: types.SimpleNamespace(
            total=card.memory_gib << 30
        ),
    )
    torch.ops._C_cuda_utils.get_max_shared_memory_per_block_device_attribute = (
        lambda device: 64 << 10
    )
    torch.cuda.get_device_capability = lambda device=None: capability


def _amd(card):
    asic = {
        "target_graphics_version": card.architecture,
        "device_id": "0x0000",
        "market_name": card.name,
    }
    _module(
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
    _module("vllm._C")
    _module("vllm._rocm_C")
    torch.version.hip, torch.version.cuda = "7.2.0", None
    import rocm_plugin.detection

    rocm_plugin.detection.COMPUTE_DEVICE = Path("/dev/null")


_library = torch.library.Library("_C", "FRAGMENT")


def _define_extension_ops():
    for probe in ("fp8", "block_fp8", "fp4"):
        name = f"cutlass_scaled_mm_supports_{probe}"
        _library.define(f"{name}(int capability) -> bool")
        _library.impl(name, lambda capability: False, "CompositeExplicitAutograd")
    # Layers look these up when built, though `custom_ops` then bypasses them.
    for name in (
        "silu_and_mul",
        "gelu_and_mul",
        "gelu_tanh_and_mul",
        "gelu_new",
        "gelu_quick",
    ):
        _library.define(f"{name}(Tensor(a!) out, Tensor input) -> ()")
