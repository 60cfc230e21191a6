"""`python -m tests.support.npu serve ...` is `vllm serve` on the simulated card."""

import torch_npu  # noqa: F401 - torch loads the real one by itself
from vllm.entrypoints.cli.main import main
from vllm.utils import system_utils

# An import asked whether CUDA exists, which torch counts as using it before a fork.
system_utils.cuda_is_in_bad_fork = lambda: False
main()
