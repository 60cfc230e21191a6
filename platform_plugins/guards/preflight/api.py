"""A server is ready only once it has answered a prompt, and its adapters load."""

from __future__ import annotations

from contextlib import nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

from vllm.v1.engine.llm_engine import LLMEngine

from platform_plugins.guards.base import ApiPart
from platform_plugins.guards.preflight import readiness
from platform_plugins.guards.shared.harmless_prompts import why_unable
from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, patch, replaced

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.metrics.loggers import StatLoggerManager

    from platform_plugins.guards.dispatcher import Dispatcher

logger = get_logger(__name__)


class PreflightApi(ApiPart):
    def __init__(self, dispatcher: Dispatcher, input_processor: InputProcessor) -> None:
        super().__init__(dispatcher, input_processor)
        if self.config.lora_config:
            _load_adapters_first()

    async def before_serving(self, engine: AsyncLLM) -> None:
        if not self.options.enforcing or "sentinel" in self.dispatcher.off:
            return
        if not readiness.takes_a_prompt(self.config):
            logger.info("Preflight sends no prompt of its own to this kind of server.")
            return
        if readiness.engine_sends_it(self.config):
            return
        try:
            with _uncounted(engine.logger_manager):
                failure = await why_unable(engine)
        except Exception:
            logger.exception("Preflight's own prompt could not run, and is left out.")
            return
        readiness.conclude(failure)


def _uncounted(manager: StatLoggerManager | None) -> Any:
    """vLLM's own metrics count only its users' requests."""
    if manager is None:
        return nullcontext()
    ours = [x for x in manager.stat_loggers if hasattr(x, "counts_for_guards")]
    return replaced(manager, "stat_loggers", ours)


@cache
def _load_adapters_first() -> None:
    @patch(LLMEngine, "add_request")
    def load_adapter_first(
        stock: Stock, self: LLMEngine, *args: Any, **kwargs: Any
    ) -> Any:
        adapter = kwargs.get("lora_request")
        key = adapter and (adapter.lora_int_id, adapter.lora_path)
        checked = vars(self).setdefault("checked_adapters", {None})
        if self.vllm_config.lora_config and key not in checked:
            self.add_lora(adapter)
            checked.add(key)
        return stock(self, *args, **kwargs)
