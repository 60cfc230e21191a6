"""Importing this puts an Atlas A2, and CANN's software, under vllm-ascend."""

import gc

import torch_npu  # noqa: F401

from tests.support.npu.guest import graphs, libraries, operators, triton_ascend

gc.disable()  # collections would take a third of the time of vLLM's imports
libraries.install()
operators.install()
triton_ascend.install()
graphs.install()
gc.freeze()
gc.enable()
