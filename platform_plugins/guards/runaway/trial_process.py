"""Tries grammars for an engine whose front end, the Rust one, cannot.

Each trial is a fork. To fork the engine would stall its steps, so this process is.
"""

from __future__ import annotations

import copy
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.context import SpawnContext, SpawnProcess
from multiprocessing.managers import BaseManager
from typing import TYPE_CHECKING, Any

from vllm.config import CompilationConfig, VllmConfig
from vllm.exceptions import VLLMClientError
from vllm.plugins import load_general_plugins
from vllm.tokenizers import cached_tokenizer_from_config

from platform_plugins.guards.runaway.trials import GrammarTrials
from platform_plugins.log import get_logger

if TYPE_CHECKING:
    from vllm import SamplingParams

logger = get_logger(__name__)


class TrialProcess:
    def __init__(self, config: VllmConfig) -> None:
        # By now these two can hold the model's layers, with their KV cache.
        config = copy.copy(config)
        config.compilation_config, config.quant_config = CompilationConfig(), None
        # Its imports take seconds, for which only a request with a grammar waits.
        self._trials = ThreadPoolExecutor(1).submit(_start, config)

    def check(self, params: SamplingParams) -> None:
        """Raises to refuse the grammar. Any thread may call it."""
        try:
            why = self._trials.result().why_refused(params)
        except Exception:
            logger.exception("The runaway guard serves a grammar untried.")
            return
        if why:
            raise ValueError(why)


class _RemoteTrials:
    def __init__(self, config: VllmConfig) -> None:
        tokenizer = cached_tokenizer_from_config(config.model_config)
        self._trials = GrammarTrials(config, tokenizer, has_backend=True)

    def why_refused(self, params: SamplingParams) -> str:
        try:
            self._trials.check(params)
        except VLLMClientError as error:
            return str(error)
        return ""


class _Daemon(SpawnProcess):
    daemon = True  # or an engine that stops while it starts would wait for it


class _DaemonContext(SpawnContext):
    Process = _Daemon


class _Manager(BaseManager):
    trials: Any


_Manager.register("trials", _RemoteTrials)


def _start(config: VllmConfig) -> Any:
    manager = _Manager(ctx=_DaemonContext())
    manager.start(_prepare_process)
    return manager.trials(config)


def _prepare_process() -> None:
    threading.Thread(target=_exit_with_engine, daemon=True).start()
    load_general_plugins()


def _exit_with_engine() -> None:
    if engine := multiprocessing.parent_process():
        engine.join()
        os._exit(0)
