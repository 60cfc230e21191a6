"""What loading asks of a card, beyond the simulation that serves."""

import re
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

# How compiled code, which has no stand-in, fails on the host.
NEEDS_A_DEVICE = re.compile(
    "from the 'CPU' backend|no NVIDIA driver|No HIP GPUs|on CUDA|a cuda device"
    "|InterpreterError|FLASHINFER_DISABLE_JIT|'_OpNamespace' '_rocm_C'"
)
unsimulated = []
"""Why this process has left its weights as they were loaded."""


def install_flash_attention():
    """vLLM's ROCm build comes with it. MLA's modules ask as they are imported."""
    from vllm.v1.attention.backends import fa_utils

    fa_utils._ROCM_FLASH_ATTN_AVAILABLE = True


@contextmanager
def on_the_host():
    from vllm.model_executor.model_loader import base_loader

    repack = base_loader.process_weights_after_loading

    def repack_if_simulated(*args):
        """By now every layer has its kernel and its weights."""
        try:
            repack(*args)
        except Exception as error:
            if not NEEDS_A_DEVICE.search(repr(error)):
                raise
            unsimulated.append(error)

    with (
        _CudaIsTheHost(),
        mock.patch.object(base_loader, repack.__name__, repack_if_simulated),
        _streaming_to_the_host(),
    ):
        yield


class _CudaIsTheHost(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.to:
            args = map(_host, args)
        return function(*args, **{k: _host(v) for k, v in (kwargs or {}).items()})


def _host(value):
    is_card = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if is_card else value


def _streaming_to_the_host():
    from runai_model_streamer import SafetensorsStreamer

    stream = SafetensorsStreamer.stream_files

    def stream_files(self, paths, device=None, is_distributed=False):
        return stream(self, paths, device="cpu")

    return mock.patch.object(SafetensorsStreamer, "stream_files", stream_files)
