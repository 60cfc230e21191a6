"""Importing this hashes the compilers' files, as each forked server otherwise would."""

from torch._inductor.codecache import torch_key
from triton.runtime.cache import triton_key

torch_key()
triton_key()
