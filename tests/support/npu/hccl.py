"""The "hccl" backend of torch.distributed: Gloo, on the device's memory."""

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from tests.support.npu import counts
from tests.support.npu.memory import on_host
from tests.support.npu.operators import require


def _lowered(tensor):
    require(tensor.device.type == "npu", "HCCL takes only NPU tensors")
    require(tensor.is_contiguous(), "HCCL takes only contiguous tensors")
    return on_host(tensor)


def _through_gloo(name):
    def collective(self, *args, **kwargs):
        counts[f"hccl_{name}"] += 1
        torch.accelerator.synchronize()
        lowered = tree_map_only(torch.Tensor, _lowered, args)
        work = getattr(self._gloo, name)(*lowered, **kwargs)
        if name in ("send", "recv"):  # waiting here could deadlock a pipeline
            self._in_flight = [*self._in_flight[-63:], args]
        else:
            work.wait()
        return work

    return collective


class Hccl(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._in_flight = []

    def getBackendName(self):
        return "hccl"

    allreduce = _through_gloo("allreduce")
    allgather = _through_gloo("allgather")
    all_gather_single = _allgather_base = _through_gloo("_allgather_base")
    broadcast = _through_gloo("broadcast")
    send = _through_gloo("send")
    recv = _through_gloo("recv")


dist.Backend.register_backend("hccl", Hccl, devices=["npu"])
