"""Lets vLLM's GPU worker run a simulated card on host memory."""

import json

import torch

# What a card would run from its compiled extensions runs as PyTorch or Triton here.
FLAGS = (
    "--enforce-eager",
    "--worker-cls=tests.support.cards.worker.SimulatedWorker",
    f"--compilation-config={json.dumps({'custom_ops': ['none']})}",
    "--no-enable-extensible-kv-cache",
    "--max-num-seqs=4",
    "--max-num-batched-tokens=64",
    "--max-model-len=256",
)


def run_on_host(card):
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
    stock.get_default_ir_op_priority = Platform.get_default_ir_op_priority
    stock.is_pin_memory_available = classmethod(lambda cls: False)
    stock.get_current_memory_usage = classmethod(lambda cls, device=None: 0)
    stock.num_compute_units = classmethod(lambda cls, device_id=0: 8)
    stock.is_integrated_gpu = classmethod(lambda cls, device_id=0: False)
    stock.is_current_stream_capturing = classmethod(lambda cls: False)

    torch.cuda.is_current_stream_capturing = lambda: False

    import vllm.v1.worker.cpu.shm  # noqa: F401  (streams and events become no-ops)
    from vllm.utils import system_utils
    from vllm.v1.sample.ops import topk_topp_sampler as top
    from vllm.v1.worker.gpu import buffer_utils

    from tests.support.interpreter import repair_interpreter

    # The interpreter cannot run the Triton version.
    top.apply_top_k_top_p_triton = lambda *a, **_: top.apply_top_k_top_p_pytorch(*a[:3])
    if card.is_amd:
        from vllm.model_executor.kernels.linear.mixed_precision import rdna_hybrid_w4a16

        # Small batches would take a compiled kernel, and larger ones take Triton.
        rdna_hybrid_w4a16._max_skinny_batch_size = lambda: 0
    buffer_utils.is_uva_available = lambda: True
    system_utils.cuda_is_in_bad_fork = lambda: False
    repair_interpreter()
