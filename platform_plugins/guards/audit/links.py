"""Sends known sums through the all-reduce that the model will use."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
import vllm.envs
from vllm.distributed import get_tp_group

from platform_plugins.guards.shared.ranks import agree
from platform_plugins.guards.shared.startup_errors import StartupError
from platform_plugins.log import get_logger
from platform_plugins.mixing import replaced

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = get_logger(__name__)

# Those that vLLM tries before the plain one, by their attributes in its communicator.
_FAST_KERNELS = {
    "qr_comm": "QuickReduce",
    "fi_pcie_ipc_ar_comm": "FlashInfer's PCIe all-reduce",
    "fi_ar_comm": "FlashInfer's all-reduce",
    "aiter_ar_comm": "AITER's all-reduce",
    "ca_comm": "vLLM's custom all-reduce",
    "symm_mem_comm": "PyTorch's symmetric-memory all-reduce",
}
# vLLM chooses a kernel by the size, and each kernel chooses an algorithm.
_TOKENS = (1, 8, 64, 512, 4096)
_MOST_VALUES = 8 << 20
# A prime, so that values from another part of the buffer never match.
_PERIOD = 4099
# QuickReduce can be told to send 4 bits a value. A lost rank of 8 is an error of 0.35.
_QUANTIZED_ERROR = 0.25


class Links:
    """All ranks use it together."""

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        self._config, self._device, self._group = config, device, get_tp_group()
        communicator = self._group.device_communicator
        found = {
            name: getattr(communicator, attribute, None)
            for attribute, name in _FAST_KERNELS.items()
        }
        self._fast = {n: k for n, k in found.items() if k and not k.disabled}
        self._chance = torch.Generator().manual_seed(0)

    def check(self, enforcing: bool) -> None:
        if (tokens := self._first_wrong_size()) is None:
            logger.info("The audit passes the all-reduce between the cards.")
            return
        symptom = f"The all-reduce gives wrong sums in a step of {tokens:,} tokens."
        if not enforcing:
            logger.error("The audit would act here. %s", symptom)
            return
        if not (culprits := self._culprits()):
            backend = torch.distributed.get_backend(self._group.device_group)
            hint = "NCCL_P2P_DISABLE=1, or " if backend == "nccl" else ""
            raise StartupError(
                f"The audit refuses to serve. {symptom} So does the plain one, over "
                f"{backend}, which points to the links between the cards: try {hint}"
                "--pipeline-parallel-size in place of --tensor-parallel-size."
            )
        for name in culprits:
            self._fast[name].disabled = True
        # That pass would call FlashInfer's or AITER's kernel directly.
        self._config.compilation_config.pass_config.fuse_allreduce_rms = False
        logger.warning(
            "%s They are right without %s, so the audit serves without.",
            *(symptom, " and ".join(culprits)),
        )

    def _culprits(self) -> list[str]:
        choices = [[name] for name in self._fast]
        if len(choices) > 1:
            choices.append(list(self._fast))
        for names in choices:
            with ExitStack() as stack:
                for name in names:
                    stack.enter_context(replaced(self._fast[name], "disabled", True))
                if self._first_wrong_size() is None:
                    return names
        return []

    def _first_wrong_size(self) -> int | None:
        width = self._config.model_config.get_hidden_size() or 1024  # 0 if unknown
        step = self._config.scheduler_config.max_num_batched_tokens
        most = min(step, _MOST_VALUES // width)
        for tokens in sorted({min(tokens, most) for tokens in _TOKENS}):
            # Twice, since a kernel may read what the last call left in its buffer.
            results = [self._sums_rightly(tokens, width) for _ in range(2)]
            if not agree(all(results)):
                return tokens
        return None

    def _sums_rightly(self, tokens: int, width: int) -> bool:
        group, dtype = self._group, self._config.model_config.dtype
        # Integers this small add up exactly in any order, in bfloat16 too.
        size = group.world_size, _PERIOD
        parts = torch.randint(-4, 5, size, generator=self._chance, device="cpu")

        def spread(pattern: torch.Tensor) -> torch.Tensor:
            repeats = tokens * width // _PERIOD + 1
            values = pattern.to(dtype).repeat(repeats)[: tokens * width]
            return values.view(tokens, width)

        ours = spread(parts[group.rank_in_group]).to(self._device)
        found, expected = group.all_reduce(ours).cpu(), spread(parts.sum(0))
        if not self._may_quantize:
            return torch.equal(found, expected)
        error = (found.float() - expected).norm() / expected.float().norm()
        return bool(error < _QUANTIZED_ERROR)

    @property
    def _may_quantize(self) -> bool:
        regime = vllm.envs.VLLM_ROCM_QUICK_REDUCE_QUANTIZATION
        return regime.upper() not in ("NONE", "FP")
