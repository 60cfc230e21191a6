"""Tries each new grammar in a sandbox, and remembers the verdict."""

from __future__ import annotations

import copy
import hashlib
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np
from cachetools import TTLCache
from vllm.exceptions import VLLMClientError
from vllm.sampling_params import SamplingParams, check_json_nesting
from vllm.tokenizers import get_tokenizer
from vllm.v1.structured_output import StructuredOutputManager, backend_xgrammar
from vllm.v1.structured_output.request import get_structured_output_key
from vllm.v1.structured_output.utils import allocate_token_bitmask

from platform_plugins.guards.runaway import sandbox
from platform_plugins.log import get_logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.pooling_params import PoolingParams
    from vllm.tokenizers import TokenizerLike
    from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

logger = get_logger(__name__)

THREADS = 8
_LIBRARIES = ("xgrammar", "llguidance.hf", "vllm.v1.structured_output.backend_outlines")
_WALK_TOKENS, _WALK_SECONDS = 32, 0.25
stock_parse = backend_xgrammar.validate_xgrammar_grammar


class GrammarRefused(VLLMClientError):
    """Not a validation error, on which vLLM would try its next backend."""

    def __init__(self, why: str) -> None:
        super().__init__(f"The grammar of this request (structured_outputs) {why}.")


class GrammarTrials:
    def __init__(
        self, config: VllmConfig, tokenizer: TokenizerLike, has_backend: bool = False
    ) -> None:
        """With `has_backend`, a front end has read each grammar and chosen that."""
        self._config, self._tokenizer = config, tokenizer
        self._has_backend = has_backend
        self._manager: StructuredOutputManager | None = None
        self._pool = ThreadPoolExecutor(THREADS, "grammar-trial")
        self._verdicts: TTLCache[object, Future[str]] = TTLCache(4096, ttl=3600)
        self._verdicts_lock, self._backends_lock = threading.Lock(), threading.Lock()

    def start(self, params: SamplingParams | PoolingParams) -> Future[str] | None:
        """Why the grammar is refused, or "". One that is invalid is left to vLLM."""
        constraint = getattr(params, "structured_outputs", None)
        if not constraint or constraint.all_constraints_none():
            return None
        key = _key(params)
        params = SamplingParams(structured_outputs=copy.copy(constraint))
        with self._verdicts_lock:
            if key not in self._verdicts:
                self._verdicts[key] = self._pool.submit(self._judge, params)
            return self._verdicts[key]

    def check(self, params: SamplingParams | PoolingParams) -> None:
        if (verdict := self.start(params)) is None:
            return
        if verdict.exception():  # which says nothing of the grammar's next request
            with self._verdicts_lock:
                self._verdicts.pop(_key(params), None)
        _obey(verdict.result)

    def parse(self, params: SamplingParams) -> None:
        """vLLM parses some grammars as it reads a request, before it has a verdict."""
        key = "parse", _key(params)
        with self._verdicts_lock:
            known = self._verdicts.get(key) or self._verdicts.get(key[1])
        if known is not None and known.done() and not known.exception():
            _obey(known.result)
        else:
            _obey(partial(self._try_parsing, key, params))
        stock_parse(params)

    def _try_parsing(self, key: object, params: SamplingParams) -> str:
        def parse() -> str:
            with suppress(Exception):  # which the caller then gets from vLLM itself
                stock_parse(params)
            return ""

        verdict: Future[str] = Future()
        verdict.set_result(_bounded(parse))
        with self._verdicts_lock:
            self._verdicts[key] = verdict
        return verdict.result()

    def _judge(self, params: SamplingParams) -> str:
        while (why := _bounded(partial(self._try, params))).startswith("?"):
            # Reading the vocabulary is slow, so every later fork inherits the result.
            with self._backends_lock:
                self._manager = self._manager or self._new_manager()
                try:
                    self._manager._get_backend(why[1:])
                except OSError:
                    raise
                except Exception as error:  # noqa: BLE001 - the client gets it
                    return f"needs {why[1:]}, which cannot read this model: {error}"
        return why

    def _new_manager(self) -> StructuredOutputManager:
        manager, model = (
            StructuredOutputManager(self._config),
            self._config.model_config,
        )
        if model.enable_prompt_embeds:
            # vLLM has added a token to this process's tokenizer, and not the engine's.
            manager.tokenizer = get_tokenizer(
                model.tokenizer,
                tokenizer_mode=model.tokenizer_mode,
                revision=model.tokenizer_revision,
                trust_remote_code=model.trust_remote_code,
            )
        return manager

    def _try(self, params: SamplingParams) -> str:
        """In the sandbox. "?name" asks for that backend."""
        backend_xgrammar.validate_xgrammar_grammar = stock_parse
        model, constraint = self._config.model_config, params.structured_outputs
        if not (self._has_backend or self._choose_backend(params)):
            return ""
        backend = self._manager and self._manager.backends.get(constraint._backend)
        if not backend:
            return f"?{constraint._backend}"
        if constraint.disable_any_whitespace:
            backend.disable_any_whitespace = True
        build = partial(backend.compile_grammar, *get_structured_output_key(constraint))
        try:
            _walk(sandbox.in_background(build), model.get_vocab_size())
        except OSError:
            raise
        except Exception as error:  # noqa: BLE001 - the client gets it
            return f"does not compile: {str(error).strip()}"
        return ""

    def _choose_backend(self, params: SamplingParams) -> bool:
        """As the server would. False for a grammar that none takes."""
        config = self._config
        try:
            params._validate_structured_outputs(
                config.model_config, config.structured_outputs_config, self._tokenizer
            )
        except Exception:  # noqa: BLE001 - the caller then gets it from vLLM itself
            return False
        return True


def _obey(verdict: Callable[[], str]) -> None:
    try:
        why = verdict()
    except sandbox.Killed:
        why = "was ended by the system as it compiled, perhaps for want of memory"
    except OSError as error:
        logger.warning("The runaway guard serves a grammar untried: %r.", error)
        return
    if why:
        raise GrammarRefused(why)


def _bounded(work: Callable[[], str]) -> str:
    """Why the grammar is refused, or ""."""
    for module in _LIBRARIES:  # or each fork would, and be charged for it
        import_module(module)
    try:
        return sandbox.run_bounded(work)
    except sandbox.TooCostly as why:
        return str(why)


def _walk(grammar: StructuredOutputGrammar, vocab_size: int) -> None:
    """Takes a few tokens at random. The engine meters those that a model takes."""
    mask, chance = allocate_token_bitmask(1, vocab_size), random.Random(0)
    deadline = time.process_time() + _WALK_SECONDS
    for _ in range(_WALK_TOKENS):
        sandbox.beat()
        if grammar.is_terminated() or time.process_time() > deadline:
            return
        grammar.fill_bitmask(mask, 0)
        if why := why_given_up(grammar):
            raise ValueError(why)
        bits = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")
        if not len(allowed := np.flatnonzero(bits[:vocab_size])):
            return
        grammar.accept_tokens("trial", [int(allowed[chance.randrange(len(allowed))])])


def why_given_up(grammar: StructuredOutputGrammar) -> str:
    """llguidance bounds its own work, and then allows only the end token."""
    matcher = getattr(grammar, "ll_matcher", None)
    return str(matcher.get_error()).partition("\n")[0] if matcher else ""


def _key(params: SamplingParams) -> bytes:
    constraint = params.structured_outputs
    # vLLM's limit on depth, before anything here recurses.
    check_json_nesting(constraint.json)
    check_json_nesting(constraint.structural_tag, structural_tag=True)
    key = get_structured_output_key(constraint), constraint.disable_any_whitespace
    return hashlib.sha256(ascii(key).encode()).digest()
