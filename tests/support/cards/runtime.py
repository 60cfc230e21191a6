"""The host stands in for the device that vLLM's GPU worker opens."""

import sys
import types
from unittest import mock

import torch


def install(card):
    _retarget_platform()
    _describe_device(card)

    import vllm.v1.worker.cpu.shm  # noqa: F401  (streams and events become no-ops)
    from vllm.utils import system_utils
    from vllm.v1.worker.gpu import buffer_utils

    from tests.support.interpreter import repair_interpreter

    buffer_utils.is_uva_available = lambda: True
    system_utils.cuda_is_in_bad_fork = lambda: False
    repair_interpreter()
    _interpret_every_kernel()
    _sort_for_top_p()
    _open_the_host()
    # To vLLM's own checks, and not to torch's, every tensor is on the card.
    torch.Tensor.is_cuda = property(
        lambda _: sys._getframe(1).f_globals["__name__"].startswith("vllm.")
    )
    # Scalar C++ compiles several times as fast.
    torch._inductor.config.cpp.simdlen = 1


def _retarget_platform():
    from vllm.platforms import current_platform
    from vllm.platforms.interface import Platform

    stock = next(
        base
        for base in type(current_platform).__mro__
        if base.__name__ in ("CudaPlatformBase", "RocmPlatform")
    )
    stock.device_type = stock.device_name = "cpu"
    stock.dispatch_key, stock.dist_backend = "CPU", "gloo"
    stock.get_device_communicator_cls = Platform.get_device_communicator_cls
    stock.num_compute_units = classmethod(lambda cls, device_id=0: 8)
    stock.is_pin_memory_available = classmethod(lambda cls: False)


def _describe_device(card):
    from vllm.platforms import current_platform

    major, minor = current_platform.get_device_capability()
    properties = types.SimpleNamespace(
        name=card.name,
        gcnArchName=card.architecture,
        major=major,
        minor=minor,
        total_memory=card.memory_gib << 30,
        multi_processor_count=8,
        is_integrated=False,
    )
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.accelerator.device_count = lambda: 4
    torch.accelerator.current_device_index = torch.cuda.current_device = lambda: 0
    torch.accelerator.set_device_index = torch.cuda.set_device = lambda device: None


def _interpret_every_kernel():
    import triton.language as tl
    import vllm.third_party.flash_linear_attention.ops as linear_attention
    from triton.runtime.autotuner import Autotuner
    from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry

    # There is nothing to compile ahead, or to time.
    JitWarmupRegistry.warmup = lambda self: None
    Autotuner.run = lambda self, *args, **kwargs: self.fn.run(
        *args, **kwargs | self.configs[0].all_kwargs()
    )
    # The interpreter swaps Triton's functions at each launch, and so misses aliases.
    for name, module in list(sys.modules.items()):
        if name.startswith(linear_attention.__name__):
            for alias in vars(module).keys() & {"exp", "exp2", "log", "log2"}:
                setattr(module, alias, lambda x, alias=alias: getattr(tl, alias)(x))


def _sort_for_top_p():
    """The Triton kernel's programs wait for each other, so they cannot take turns."""
    from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton

    def apply(*args, **_):
        return topk_topp_sampler.apply_top_k_top_p_pytorch(*args[:3])

    for module in (topk_topp_sampler, topk_topp_triton):
        module.apply_top_k_top_p_triton = apply


def _open_the_host():
    from vllm.model_executor.offloader import prefetch
    from vllm.v1.worker import gpu_worker

    stock = gpu_worker.Worker.init_device

    class TorchOnTheHost:
        def __getattr__(self, name):
            return getattr(torch, name)

        def device(self, name):
            # So the host, which that name would be, is somewhere else.
            return torch.device("meta" if name == "cpu" else "cpu")

    prefetch.torch = TorchOnTheHost()

    def init_device(worker):
        with (
            mock.patch.object(worker.device_config, "device_type", "cuda"),
            mock.patch.object(gpu_worker, "torch", TorchOnTheHost()),
        ):
            stock(worker)

    gpu_worker.Worker.init_device = init_device
