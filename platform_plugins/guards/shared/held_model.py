"""The model in a runner, for the guards that run it outside vLLM's steps.

All ranks make each call together.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from vllm.config import ModelConfig, set_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.interfaces import supports_multimodal
from vllm.sequence import IntermediateTensors
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from platform_plugins.guards.shared.ranks import gather_in
from platform_plugins.guards.shared.step_cache import StepCache
from platform_plugins.guards.shared.tracing import Layer, find_layers
from platform_plugins.kernels.maxima import row_maxima
from platform_plugins.mixing import replaced

# The largest activations come at the first token and at delimiters. Whatever this
# misses, recovery meets while serving.
_TEXT = (
    "The river rose 3.5 metres overnight, and by dawn the old bridge was closed.\n\n"
    'def mean(xs):\n    return sum(xs) / len(xs)  # {"n": [1, 20, 300]}\n\n'
    "Q: ¿Dónde está la estación? 今天天气很好。\nA: Turn left; it's 10% further!"
)
_MAX_TOKENS = 96


class HeldModel:
    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner = runner
        self.module = runner.get_model()
        self.dtype = runner.model_config.dtype
        self.hidden_size = runner.model_config.get_hidden_size()
        self.is_first_stage = runner.is_first_pp_rank
        self.is_last_stage = runner.is_last_pp_rank
        self.step_cache = StepCache(runner)

    @staticmethod
    def of(runner: GPUModelRunner) -> HeldModel:
        return vars(runner).setdefault("held_model", HeldModel(runner))

    @cached_property
    def layers(self) -> Sequence[Layer]:
        attention = self._runner.compilation_config.static_forward_context
        encoders = set(self.encoders)  # whose rows are not tokens
        found = find_layers(self.module, attention)
        return [layer for layer in found if layer.module not in encoders]

    @cached_property
    def encoders(self) -> Sequence[torch.nn.Module]:
        """Every module that is not part of the language model."""
        modules, language = list(self.module.modules()), language_model(self.module)
        parts = [language]
        if language not in modules and getattr(language, "model", None) is not None:
            # Transformers' backend gives a view, which has the encoders as children.
            heads = (m for m in self.module.children() if m is not self.module.model)
            parts = [language.model, *heads]
        reading = {module for part in parts for module in part.modules()}
        return [module for module in modules if module not in reading]

    @cached_property
    def calibration_tokens(self) -> list[int]:
        model, scheduler = self._runner.model_config, self._runner.scheduler_config
        limit = min(_MAX_TOKENS, model.max_model_len, scheduler.max_num_batched_tokens)
        vocabulary = range(model.get_vocab_size())
        tokens = encoded(model, _TEXT)[:limit]
        return tokens or random.Random(0).choices(vocabulary, k=limit)

    @contextmanager
    def uncompiled_step(self) -> Iterator[list[Any]]:
        """Surrounds one of vLLM's steps. As the model runs, the list has its batch."""
        prepare, batches = self._runner.prepare_inputs, []

        def keep_batch(*args: Any, **kwargs: Any) -> Any:
            batches.append(prepare(*args, **kwargs))
            return batches[-1]

        with (
            replaced(self._runner, "prepare_inputs", keep_batch),
            self.step_cache.bypass(),
        ):
            yield batches

    def forward(self, tokens: Sequence[int]) -> torch.Tensor | None:
        """Uncompiled, with no KV cache. The last stage returns the hidden states."""
        received, output, failure = None, None, None
        if not self.is_first_stage:
            received = get_pp_group().recv_tensor_dict()
        if received != {}:  # which is how an earlier stage says that it failed
            try:
                output = self._run(tokens, received and IntermediateTensors(received))
            except Exception as error:  # noqa: BLE001 - raised below, on every stage
                failure = error
        if not self.is_last_stage:
            get_pp_group().send_tensor_dict({} if output is None else output.tensors)
        for message in filter(
            None, gather_in(get_pp_group(), failure and repr(failure))
        ):
            raise RuntimeError(f"the model raised {message}") from failure
        if not self.is_last_stage:
            return None
        return output[0] if isinstance(output, tuple) else output

    @torch.inference_mode()
    def top_logit(self, hidden_states: torch.Tensor) -> float:
        """Its magnitude, for the last token. The others may well be -inf."""
        if self._runner.is_pooling_model:
            return 0.0
        logits = self.module.compute_logits(hidden_states[-1:])
        return 0.0 if logits is None else abs(float(row_maxima(logits)))

    @torch.inference_mode()
    def _run(self, tokens: Sequence[int], received: Any) -> Any:
        runner, count = self._runner, len(tokens)
        positions = torch.arange(count, device=runner.device)
        if runner.model_config.uses_mrope:
            positions = positions.repeat(runner.model_config.mrope_num_dims, 1)
        if runner.lora_config:
            runner._set_active_loras((0,), (0,) * count, set())
        ids = torch.tensor(tokens, dtype=torch.int32, device=runner.device)
        with (
            self.step_cache.bypass(),
            set_current_vllm_config(runner.vllm_config),
            set_forward_context(None, runner.vllm_config, num_tokens=count),
        ):
            return self.module(
                input_ids=ids if self.is_first_stage else None,
                positions=positions,
                intermediate_tensors=received,
                inputs_embeds=None,
            )


def encoded(model: ModelConfig, text: str) -> list[int]:
    """Empty if there is no tokenizer, or if it knows none of the words."""
    if (tokenizer := cached_tokenizer_from_config(model)) is None:
        return []
    tokens = [t for t in tokenizer.encode(text) if t < model.get_vocab_size()]
    return tokens if set(tokens) - set(tokenizer.all_special_ids) else []


def language_model(model: Any) -> Any:
    """The part of a model that reads tokens."""
    try:
        return model.get_language_model() if supports_multimodal(model) else model
    except NotImplementedError:  # it does not mark its parts
        return model
