"""Checks a model around vLLM's loading of it."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import BaseModelLoader

from platform_plugins.guards.dispatcher import Dispatcher
from platform_plugins.guards.preflight import FINDINGS, markers, naming, sizes, values
from platform_plugins.guards.preflight.downloads import DownloadCheck
from platform_plugins.guards.preflight.findings import harmless, refuse_or_warn
from platform_plugins.guards.preflight.stream import Stream
from platform_plugins.log import get_logger
from platform_plugins.mixing import replaced
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf.loader import GgufLoader

logger = get_logger(__name__)

_SHOWN = 5


def report(dispatcher: Dispatcher, fault: str, what: str = "this model") -> None:
    refuse_or_warn(dispatcher.options, fault, what)
    dispatcher.count(FINDINGS)


class CheckedLoader(BaseModelLoader):
    dispatcher: Dispatcher
    is_draft = False
    _stream: Stream | None = None

    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> Any:
        model = super().load_model(vllm_config, model_config, prefix)
        dtype = model_config.dtype
        with torch.inference_mode(), harmless():
            if broken := values.non_finite_packed_layers(model, dtype):
                name = broken[0]
                fault = self._blame(name, model, model_config)
                self._report(
                    fault or f"{name} has weights or scales that are not finite"
                )
            if self._is_whole:
                for fault in values.zero_ends(model, model_config):
                    self._report(fault)
        return model

    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        stock = model.load_weights
        download = DownloadCheck(self.dispatcher.config, model_config, self._report)
        is_gguf = isinstance(self, GgufLoader)
        if is_gguf:  # whose tensors reach the model converted
            self.watch_tensor = download.inspect_gguf

        def load_weights(tensors: Iterable[tuple[str, torch.Tensor]]) -> Any:
            stream = self._stream = Stream(model_config, self.is_draft, self._report)
            with_head = model_config.runner_type == "generate"
            planted = markers.plant(model, self._is_whole, with_head or self.is_draft)
            config = model_config.hf_text_config
            if not is_gguf:
                tensors = download.watch(tensors, stream.files)
            try:
                with sizes.checking_sizes(model, config, stream):
                    loaded = stock(stream.watch(tensors))
            except Exception as error:
                is_named = isinstance(error, CheckpointError)
                if not is_named and (cause := stream.explain(error)):
                    raise CheckpointError(
                        f"Cannot load {model_config.model}: {cause}."
                    ) from error
                raise
            with harmless():
                download.check_tails(stream.files)
                self._check(model, model_config, planted, stream)
            return loaded

        with replaced(model, "load_weights", load_weights):
            super().load_weights(model, model_config)

    def _prepare_weights(self, *args: Any, **kwargs: Any) -> Any:
        found = super()._prepare_weights(*args, **kwargs)
        if self._stream is not None:
            self._stream.files[:] = sorted(found[1])
        return found

    @property
    def _is_whole(self) -> bool:
        """Most drafts take their embedding and head from the target."""
        speculation = self.dispatcher.config.speculative_config
        return not self.is_draft or speculation.method == "draft_model"

    def _check(
        self,
        model: Any,
        model_config: ModelConfig,
        planted: list[markers.Marker],
        stream: Stream,
    ) -> None:
        try:
            suspects = values.unfit_parameters(model)
            suspects = list(filter(stream.may_have_spoilt, suspects))
        finally:
            unfilled = markers.collect(planted)
        names = stream.names
        missing = [naming.missing_name(shard, model, names) for shard in unfilled]
        if fault := stream.narrowed_without_scale(with_head=self._is_whole):
            self._report_unless_draft(fault)
        elif missing := [name for name in dict.fromkeys(missing) if name not in names]:
            self._report_unless_draft(_explain_missing(missing, stream, model_config))
        # Padding that nothing filled can hold NaN too, so the checkpoint has to agree.
        elif suspects and (fault := self._blame(suspects[0], model, model_config)):
            self._report(fault)
        elif unfilled:
            self._report_unless_draft(f"{unfilled[0].module} was never loaded")
        elif fault := stream.unscaled(model):
            self._report(fault)

    def _blame(self, name: str, model: Any, model_config: ModelConfig) -> str | None:
        if hasattr(self, "first_unfit_tensor"):
            return self.first_unfit_tensor(model_config)
        tensors = self.get_all_weights(model_config, model)
        return naming.blame(name, tensors, model_config.dtype)

    def _report_unless_draft(self, fault: str) -> None:
        """Quantized checkpoints often lack or misdescribe a draft's tensors."""
        if not self.is_draft:
            self._report(fault)
            return
        logger.warning("Preflight finds that speculation only costs time: %s.", fault)
        self.dispatcher.count(FINDINGS)

    def _report(self, fault: str) -> None:
        report(
            self.dispatcher, fault, "the draft model" if self.is_draft else "this model"
        )


def _explain_missing(missing: list[str], stream: Stream, config: ModelConfig) -> str:
    if foreign := stream.foreign_files():
        return foreign
    if missing[0].endswith(".weight") and not config.quantization:
        # It may be there, in a quantized format that the config does not mention.
        module = missing[0].removesuffix("weight")
        for name in stream.names:
            if name.startswith(module) and (unread := stream.unread_format(name)):
                return unread
    shown = ", ".join(missing[:_SHOWN])
    if len(missing) > _SHOWN:
        shown += f" and {len(missing) - _SHOWN} more"
    return f"the checkpoint lacks {shown}{stream.blocks_lacking()}"
