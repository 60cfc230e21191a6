"""Runs an image or audio encoder again, in float32, when it has overflowed float16.

Encoders have no sites that could be trusted: some clip their values, and some hand on
a stream that no norm has read. So nothing here depends on their structure.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.linear import LinearBase
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from platform_plugins.guards.shared.held_model import HeldModel
from platform_plugins.guards.shared.ranks import agree
from platform_plugins.log import get_logger
from platform_plugins.mixing import Mixin, replaced

logger = get_logger(__name__)
_warn_once = cache(logger.warning)

# After an overflow, this many batches skip the try in float16. So a model that always
# overflows seldom runs twice, and one odd picture slows no others for good.
_WIDE_BATCHES = 16


class WidenedEncoderRunner(Mixin):
    held_model: HeldModel
    why_not_widened: str | None
    """If it may only say that the encoder has overflowed."""
    count_cure: Callable[[], None]
    _wide_batches_left = 0

    def execute_mm_encoder(self, mm_kwargs: list[Any]) -> list[torch.Tensor]:
        if self._wide_batches_left and (features := self._encode_wide(mm_kwargs)):
            self._wide_batches_left -= 1
            return features
        self._wide_batches_left = 0
        features = super().execute_mm_encoder(mm_kwargs)
        if agree(_are_finite(features)):
            return features
        if self.why_not_widened:
            why = self.why_not_widened
            _warn_once(f"The encoder's result is not finite, and stays so: {why}.")
        elif cured := self._encode_wide(mm_kwargs):
            _warn_once(
                "Headroom runs the encoder in float32 for inputs that overflow float16."
            )
            self.count_cure()
            self._wide_batches_left = _WIDE_BATCHES
            return cured
        return features  # for which the sentinel fails their requests

    def _encode_wide(self, mm_kwargs: list[Any]) -> list[torch.Tensor] | None:
        encode, features = super().execute_mm_encoder, None
        try:
            with (
                self.held_model.step_cache.bypass(),
                replaced(self, "cudagraph_manager", None),
                _in_float32(self.held_model.encoders),
            ):
                # One at a time, since the KV cache has the device's spare memory.
                features = [encode([item])[0].to(self.dtype) for item in mm_kwargs]
        except Exception:
            logger.exception("Headroom could not run the encoder in float32.")
        return features if agree(features is not None) else None


def _are_finite(features: Sequence[torch.Tensor]) -> bool:
    with gpu_sync_allowed():
        return all(bool(item.isfinite().all()) for item in features)


@contextmanager
def _in_float32(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Linear layers keep their weights and kernels. The other weights are small."""
    linears = [m for m in modules if isinstance(m, LinearBase | torch.nn.Linear)]
    with ExitStack() as stack:
        for method in {m.quant_method for m in linears if isinstance(m, LinearBase)}:
            stack.enter_context(
                replaced(method, "apply", partial(_apply, method.apply))
            )
        for module in linears:
            if isinstance(module, torch.nn.Linear):
                multiply = partial(torch.nn.functional.linear, weight=module.weight)
                forward = partial(_multiply, multiply, bias=module.bias)
                stack.enter_context(replaced(module, "forward", forward))
        for module in set(modules).difference(*(m.modules() for m in linears)):
            _widen(module, stack)
        yield


def _widen(module: torch.nn.Module, undo: ExitStack) -> None:
    if isinstance(module, CustomOp):  # whose kernels may take only 16 bits
        undo.enter_context(replaced(module, "_forward_method", module.forward_native))
    for name in [name for name, held in vars(module).items() if held is torch.float16]:
        undo.enter_context(replaced(module, name, torch.float32))
    weights = {
        name: weight
        for name, weight in module.named_parameters(recurse=False)
        if weight.dtype == torch.float16
    }
    for name, weight in weights.items():
        undo.enter_context(replaced(module, name, weight.float()))
    if weights:
        undo.enter_context(module.register_forward_pre_hook(_widen_inputs))


def _widen_inputs(module: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        x.float() if getattr(x, "dtype", None) == torch.float16 else x for x in inputs
    )


def _apply(
    stock: Callable[..., torch.Tensor],
    layer: LinearBase,
    x: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    return _multiply(partial(stock, layer), x, bias)


def _multiply(
    in_float16: Callable[[torch.Tensor], torch.Tensor],
    x: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """Rows shorter than 1 give no product that is larger than a weight's own row."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    factor = length.clamp_(min=2.0**-24).log2_().ceil_().exp2_()
    product = in_float16((x / factor).half()) * factor
    return product if bias is None else product.add_(bias)
