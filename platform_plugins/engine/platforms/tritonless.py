"""A platform with no Triton, which runs vLLM's GPU runner on our torch kernels."""

from argparse import ArgumentParser
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, get_args

from platform_plugins import reliance
from platform_plugins.attention.hybrid import (
    has_gated_delta_layers,
    register_gated_delta_layers,
)
from platform_plugins.engine.compat import is_unset
from platform_plugins.engine.platforms.base import PluginPlatform
from platform_plugins.quantization import gguf

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# vLLM's code for these calls Triton or FlashInfer itself, with no layer to replace.
_GPU_ONLY = (
    "BeamForCausalLM",
    "ErgoForCausalLM",
    "FlintForCausalLM",
    "InklingForCausalLM",
    "InklingForConditionalGeneration",
)


class TritonlessPlatform(PluginPlatform):
    gated_delta_layer = "platform_plugins.attention.gated_delta:TorchGatedDeltaNet"

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from platform_plugins.engine.torch_runner import register_runner_kernels

        register_runner_kernels(cls.top_k_top_p())

    @classmethod
    def top_k_top_p(cls) -> Callable[..., Any] | None:
        """The device's own `apply_top_k_top_p(logits, k, p)`, if it has one."""
        return None

    @classmethod
    def pre_register_and_update(cls, parser: ArgumentParser | None = None) -> None:
        from vllm.model_executor.models.config import Gemma4Config

        super().pre_register_and_update(parser)
        # A patch: all it does is force TRITON_ATTN for heads of two sizes, which our
        # backends take. Delete it when vLLM leaves that choice to the platform.
        Gemma4Config.verify_and_update_config = staticmethod(lambda vllm_config: None)

    @classmethod
    def activate(cls) -> None:
        super().activate()
        module = "platform_plugins.quantization.float_cache"
        reliance.start("float-cache", f"{module}:overrule_checkpoints")

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{__package__}.lora.TorchPunicaWrapper"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        super().apply_config_platform_defaults(vllm_config)
        compilation = vllm_config.compilation_config
        if is_unset(compilation.mode):
            # Without Triton, compiling needs a C++ compiler and takes minutes.
            compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        # No call to a base: CpuPlatform's demands triton-cpu and preloads libraries.
        if (model := vllm_config.model_config) is not None:
            features = cls.unsupported_features(vllm_config)
            if used := [name for name, in_use in features.items() if in_use]:
                raise ValueError(
                    f"Cannot serve {model.model} on {cls.hardware().name}, which does "
                    f"not support {'; '.join(used)}."
                )
        vllm_config.parallel_config.disable_custom_all_reduce = True
        vllm_config.compilation_config.cudagraph_capture_sizes = []

    @classmethod
    def known_holes(cls, vllm_config: "VllmConfig") -> set[str]:
        return {"attention", "gemm", "state"}

    @classmethod
    def prepare_worker(cls, vllm_config: "VllmConfig") -> None:
        super().prepare_worker(vllm_config)
        if has_gated_delta_layers(vllm_config.model_config):
            register_gated_delta_layers(cls.gated_delta_layer)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: Any,
        num_heads: int | None = None,
    ) -> str:
        from platform_plugins.attention.registry import (
            choose_among_registered,
            note_layer,
        )

        note_layer(attn_selector_config)
        hardware, layer = cls.hardware(), attn_selector_config
        names = [backend.name for backend in hardware.attention_backends]
        if selected_backend is None:
            return choose_among_registered(names, layer, "the first choice")
        if selected_backend.name not in names:
            raise ValueError(
                f"--attention-backend {selected_backend.name} does not run on "
                f"{hardware.name}. Use one of: {', '.join(names)}."
            )
        return choose_among_registered([selected_backend.name], layer, "asked for")

    @classmethod
    def unsupported_features(cls, vllm_config: "VllmConfig") -> dict[str, object]:
        """What we have no kernels for, each with something true if it is in use."""
        from vllm.model_executor.layers.quantization import QuantizationMethods

        from platform_plugins.quantization.registration import METHODS

        model, parallel = vllm_config.model_config, vllm_config.parallel_config
        text = model.hf_text_config
        features: dict[str, object] = {
            f"{model.quantization} quantization": (
                # Another package's method answers for itself.
                model.quantization in get_args(QuantizationMethods)
                and model.quantization not in (gguf.METHOD, *METHODS)
            ),
            "state-space layers other than Qwen's gated delta net": (
                (model.is_hybrid or model.is_attention_free)
                and not has_gated_delta_layers(model)
            ),
            "ReplaySSM": vllm_config.cache_config.use_replayssm,
            "MLA models": model.use_mla,
            "models that vLLM implements only for GPUs": (
                model.architecture in _GPU_ONLY
            ),
            "MiMo's key and value heads of different sizes": (
                text.model_type.startswith("mimo_v2")
                and getattr(text, "v_head_dim", None) not in (None, text.head_dim)
            ),
            "encoder-decoder models": model.is_encoder_decoder,
            "diffusion models": vllm_config.diffusion_config,
            "watermarking": vllm_config.watermark_config,
            "sleep mode": model.enable_sleep_mode,
            "micro-batching": parallel.use_ubatching,
            "batch-sharded sampling": parallel.enable_batch_sharded_sampling,
            "context parallelism": (
                parallel.decode_context_parallel_size > 1
                or parallel.prefill_context_parallel_size > 1
            ),
        }
        if (speculation := vllm_config.speculative_config) is not None:
            method, sampling = speculation.method, speculation.rejection_sample_method
            features |= {
                f"{method} speculation (use ngram)": method
                not in ("ngram", "ngram_gpu"),
                f"{sampling} rejection sampling": sampling != "standard",
                "probabilistic drafts": speculation.draft_sample_method
                == "probabilistic",
                "speculation with a hybrid model": model.is_hybrid,
                "adaptive verification": speculation.enable_adaptive_verification,
            }
        return features
