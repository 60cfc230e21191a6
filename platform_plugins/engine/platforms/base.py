"""What every one of our platforms adds to vLLM's.

vLLM imports this while it is still resolving `current_platform`, so anything that
reads that name is imported late.
"""

from typing import TYPE_CHECKING, Any

from vllm.platforms.interface import Platform

from platform_plugins import reliance
from platform_plugins.engine.platforms.selection import select
from platform_plugins.hardware import Hardware
from platform_plugins.host import Host

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class PluginPlatform(Host, Platform):
    """List it before the vLLM platform that it extends."""

    is_ours = True

    @classmethod
    def hardware(cls) -> Hardware:
        selection = select()
        if selection.hardware is None:
            raise RuntimeError(f"{cls.__name__} is not in use: {selection.reason}")
        return selection.hardware

    @classmethod
    def activate(cls) -> None:
        from platform_plugins.attention.registry import register_attention_backends

        register_attention_backends(cls.hardware())

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        super().apply_config_platform_defaults(vllm_config)
        if vllm_config.model_config is not None:
            from platform_plugins.engine.platforms.sums import configure_reductions

            configure_reductions(vllm_config, cls.reductions(vllm_config))

    @classmethod
    def prepare_worker(cls, vllm_config: "VllmConfig") -> None:
        from platform_plugins.engine.platforms.sums import widen_all_reduce
        from platform_plugins.quantization import registration

        reductions = cls.reductions(vllm_config)
        if "allreduce" in reductions:
            widen_all_reduce()
        if "logits" in reductions:
            registration.widen_packed_heads()
        if not cls.has_stock_gemms:
            registration.register_float_experts()
        if vllm_config.model_config.architecture == "Gemma3nForCausalLM":
            reliance.start("gemma3n", f"{__package__}.gemma3n:add_per_layer_embeddings")

    @classmethod
    def sums_in_fp32(cls, kernel: str) -> bool | None:
        """Of a kernel as vLLM names it, under `--fp32-reduce`. None is not known."""
        return True

    @classmethod
    def report_sums(cls, vllm_config: "VllmConfig", model: Any) -> None:
        from platform_plugins.engine.platforms.sums import report_sums

        report_sums(model, cls.reductions(vllm_config), cls.sums_in_fp32)
