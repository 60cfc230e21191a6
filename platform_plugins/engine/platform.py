"""What every one of our platforms adds to vLLM's.

vLLM imports this while it is still resolving `current_platform`, so anything that
reads that name is imported late.
"""

from argparse import ArgumentParser
from typing import TYPE_CHECKING, Any

from vllm.platforms.interface import Platform

from platform_plugins.engine.flags import add_flags, read_yaml_booleans
from platform_plugins.engine.selection import select
from platform_plugins.hardware import Hardware
from platform_plugins.kernel_choice import check_gemm_name
from platform_plugins.log import get_logger
from platform_plugins.options import CONFIG_KEY, read_options
from platform_plugins.reductions import Reductions, resolve_reductions

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from platform_plugins.kernels.row_scan import RowScan

logger = get_logger(__name__)


class PluginPlatform(Platform):
    """List it before the vLLM platform that it extends."""

    has_stock_gemms = False
    """Whether vLLM's own quantized kernels run on this hardware."""

    @classmethod
    def hardware(cls) -> Hardware:
        selection = select()
        if selection.hardware is None:
            raise RuntimeError(f"{cls.__name__} is not in use: {selection.reason}")
        return selection.hardware

    @classmethod
    def activate(cls) -> None:
        """Registers our parts with vLLM. Runs once in each process."""
        from platform_plugins.engine.byte_order_mark import accept_byte_order_marks
        from platform_plugins.engine.float16 import defer_float16_refusal
        from platform_plugins.engine.gguf import register_gguf
        from platform_plugins.engine.patches import install_guards
        from platform_plugins.engine.quantization import read_settings_with_configs
        from platform_plugins.engine.registry import register_attention_backends

        register_attention_backends(cls.hardware())
        read_settings_with_configs()
        accept_byte_order_marks()
        read_yaml_booleans()
        register_gguf()
        defer_float16_refusal()
        install_guards()

    @classmethod
    def pre_register_and_update(cls, parser: ArgumentParser | None = None) -> None:
        super().pre_register_and_update(parser)
        if parser is not None:
            add_flags(parser)
        else:
            logger.info("Serving on %s: %s.", cls.hardware().name, select().reason)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        super().apply_config_platform_defaults(vllm_config)
        given = vllm_config.additional_config
        if isinstance(given, dict):
            # Spelt out in full, so that vLLM's compile cache key covers defaults too.
            resolved = read_options(given).model_dump(mode="json")
            vllm_config.additional_config = {**given, CONFIG_KEY: resolved}
        if vllm_config.model_config is not None:
            from platform_plugins.engine.float16 import refuse_float16_without_headroom
            from platform_plugins.engine.reductions import configure_reductions

            refuse_float16_without_headroom(vllm_config)
            check_gemm_name(cls.hardware(), read_options(given).gemm_kernel)
            configure_reductions(vllm_config, cls.reductions(vllm_config))

    @classmethod
    def known_holes(cls, vllm_config: "VllmConfig") -> set[str]:
        """The reductions that `--fp32-reduce auto` switches on."""
        return set()

    @classmethod
    def reductions(cls, vllm_config: "VllmConfig") -> Reductions:
        options = read_options(vllm_config.additional_config)
        return resolve_reductions(options, cls.hardware(), cls.known_holes(vllm_config))

    @classmethod
    def prepare_worker(cls, vllm_config: "VllmConfig") -> None:
        """Runs in each worker once its device is up, before the model is built."""
        from platform_plugins.engine import quantization
        from platform_plugins.engine.reductions import widen_all_reduce

        reductions = cls.reductions(vllm_config)
        if "allreduce" in reductions:
            widen_all_reduce()
        if "logits" in reductions:
            quantization.widen_packed_heads()
        speculation = vllm_config.speculative_config
        if vllm_config.quant_config or speculation:  # a draft may be quantized
            quantization.register_formats()
        if not cls.has_stock_gemms:
            quantization.register_float_experts()
            quantization.require_every_tensor(vllm_config)

    @classmethod
    def sums_in_fp32(cls, kernel: str) -> bool | None:
        """Of a kernel as vLLM names it, under `--fp32-reduce`. None is not known."""
        return True

    @classmethod
    def report_sums(cls, vllm_config: "VllmConfig", model: Any) -> None:
        from platform_plugins.engine.reductions import report_sums

        report_sums(model, cls.reductions(vllm_config), cls.sums_in_fp32)

    @classmethod
    def row_scan(cls) -> "RowScan":
        """The sentinel's kernel, which runs at every step."""
        from platform_plugins.kernels.row_scan import scan_rows

        return scan_rows
