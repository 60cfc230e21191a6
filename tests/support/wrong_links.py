"""Cards whose links lose part of a large sum. `WRONG` says in which all-reduce."""

import os

import torch
from vllm.distributed import get_tp_group
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from platform_plugins.mixing import mix_into
from tests.support.probe import Probe

_FIRST_STAGE_BYTES = 4096


class WrongLinks(Probe):
    pass


def _all_reduce(values, is_wrong):
    total = values.clone()
    torch.distributed.all_reduce(total, group=get_tp_group().device_group)
    if is_wrong and values.nbytes > _FIRST_STAGE_BYTES:
        # As where a write to a peer never arrives: its share of the sum is missing.
        total.view(-1)[total.numel() // 2 :] = values.flatten()[total.numel() // 2 :]
    return total


class _CustomAllReduce:
    disabled = False

    def should_custom_ar(self, values):
        return True

    def custom_all_reduce(self, values):
        return _all_reduce(values, os.environ["WRONG"] in ("custom", "every"))


class _Nccl:
    disabled, world_size = False, 2

    def all_reduce(self, values):
        return _all_reduce(values, os.environ["WRONG"] == "every")


class _DispatchingAsOnACard:
    """vLLM's own choice of kernel."""

    all_reduce = CudaCommunicator.all_reduce
    ca_comm, pynccl_comm = _CustomAllReduce(), _Nccl()
    qr_comm = fi_ar_comm = fi_pcie_ipc_ar_comm = aiter_ar_comm = symm_mem_comm = None
    use_aiter_allreduce = False


def _init(self, *args, init=GPUModelRunner.__init__, **kwargs):
    init(self, *args, **kwargs)
    mix_into(get_tp_group().device_communicator, _DispatchingAsOnACard)


GPUModelRunner.__init__ = _init
