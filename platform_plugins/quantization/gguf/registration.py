"""Lets vLLM take a GGUF file as its model."""

import functools
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import vllm.envs
from vllm.config import VllmConfig
from vllm.engine import arg_utils
from vllm.logger import configure_logging_if_needed
from vllm.tokenizers import registry

from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, patch
from platform_plugins.options import OptionError, read_options
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf import METHOD
from platform_plugins.quantization.gguf.reference import is_gguf, locate, source_of

if TYPE_CHECKING:
    from platform_plugins.quantization.gguf.file import GgufFile

logger = get_logger(__name__)

_OTHER_PLUGIN = "vllm_gguf_plugin"


def register_gguf() -> None:
    """Everything else is imported and registered only once a GGUF model turns up."""
    patch(arg_utils.EngineArgs, "create_engine_config")(_redirecting)
    patch(arg_utils.EngineArgs, "create_model_config")(_redirecting)

    @patch(arg_utils, "get_model_path")
    def keep_gguf_names(stock: Stock, model: Any, revision: str | None = None) -> Any:
        return model if is_gguf(str(model)) else stock(model, revision)

    @patch(registry, "cached_resolve_tokenizer_args")
    def convert_gguf_tokenizer(
        stock: Stock, name: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if is_gguf(str(name)):  # as from `vllm bench serve`
            from platform_plugins.quantization.gguf.file import GgufFile
            from platform_plugins.quantization.gguf.folders import tokenizer_folder

            path = locate(
                str(name),
                kwargs.pop("revision", None),
                None,
                kwargs.get("download_dir"),
            )
            name = str(tokenizer_folder(GgufFile(path), _cache()))
        return stock(name, *args, **kwargs)


def _cache() -> Path:
    return Path(vllm.envs.VLLM_CACHE_ROOT, "gguf")


def prepare_gguf_worker(vllm_config: VllmConfig) -> None:
    if vllm_config.load_config.load_format == METHOD:
        _register_loader()
        if vllm_config.model_config.quantization == METHOD:
            _register_quantization()


def _redirecting(create: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    if is_gguf(str(self.model)):
        _redirect(self, str(self.model))
    elif self.load_format == "gguf" and is_gguf(self.model_weights):
        # vllm-gguf-plugin wraps this method too, and has moved the name there.
        _redirect(self, self.model_weights)
    mmproj = read_options(self.additional_config).mmproj
    if mmproj is not None and self.load_format != METHOD:
        raise OptionError(
            f"--mmproj needs a Qwen3.5 or Qwen3-VL GGUF file as the model, and "
            f"{self.model} is not one. Leave --mmproj out."
        )
    return create(self, *args, **kwargs)


def _redirect(args: arg_utils.EngineArgs, model: str) -> None:
    """Points `args` at the file for weights, and at its folders for the rest."""
    from platform_plugins.quantization.gguf.file import GgufFile
    from platform_plugins.quantization.gguf.folders import (
        config_folder,
        tokenizer_folder,
    )
    from platform_plugins.quantization.gguf.generation_config import suppressed_tokens
    from platform_plugins.quantization.gguf.vision_choice import choose_mmproj

    for option in ("quantization", "load_format", "config_format"):
        if (value := getattr(args, option)) not in (None, "auto", "hf", "gguf", METHOD):
            flag = "--" + option.replace("_", "-")
            raise ValueError(f"{flag} {value} cannot read {model}. Leave {flag} out.")

    # Outside `vllm serve`, vLLM would do this only after we have logged.
    configure_logging_if_needed(args.create_logging_config())

    def open_file(name: str, revision: str | None) -> GgufFile:
        return GgufFile(locate(name, revision, args.hf_token, args.download_dir))

    cache = _cache()
    file = open_file(model, args.revision)
    if not _is_ours(file):
        _hand_over(args, model, file)
        return
    mmproj = choose_mmproj(args, model, file)
    args.model = str(config_folder(file, cache, mmproj))
    tokenizer = str(args.tokenizer or model)
    if args.skip_tokenizer_init:
        args.tokenizer = args.model
    elif tokenizer == model:
        args.tokenizer = str(tokenizer_folder(file, cache))
    elif is_gguf(tokenizer):
        other = open_file(tokenizer, args.tokenizer_revision)
        args.tokenizer = str(tokenizer_folder(other, cache))
    if file.is_float16 and args.dtype == "auto":
        args.dtype = _dtype_for_float16_weights(args, has_encoder=mmproj is not None)
    args.masked_token_ids = args.masked_token_ids or suppressed_tokens(file.metadata)
    args.model_weights = str(file.path)
    args.served_model_name = args.served_model_name or model
    args.load_format, args.config_format = METHOD, "hf"
    # A file of plain floats gets the platform's dense kernels.
    args.quantization = METHOD if file.is_quantized else None
    if file.is_quantized:
        _register_quantization()
    other_plugin = ", not vllm-gguf-plugin," if find_spec(_OTHER_PLUGIN) else ""
    logger.info(
        "vllm-platform-plugins%s loads %s. Its config is in %s.",
        other_plugin,
        file.path,
        args.model,
    )
    if mmproj:
        logger.info("Images and videos go through %s.", mmproj.path)


def _dtype_for_float16_weights(args: arg_utils.EngineArgs, has_encoder: bool) -> str:
    """bfloat16 would round them, but cannot overflow where headroom does not reach."""
    options = read_options(args.additional_config)
    obstacles = {
        "headroom is off": not (options.enforcing and options.headroom),
        "headroom does not rescale an mmproj": has_encoder,
        "headroom is off beside a KV connector": args.kv_transfer_config,
        "headroom may be off in this kind of parallelism": (
            args.data_parallel_size > 1
            or args.decode_context_parallel_size > 1
            or args.prefill_context_parallel_size > 1
        ),
        "headroom is off under fast prefill": args.kv_sharing_fast_prefill,
        "headroom does not rescale a draft model": args.speculative_config,
    }
    if why := next((why for why, holds in obstacles.items() if holds), None):
        logger.info(
            "The file's F16 weights may be rounded to bfloat16, since %s. "
            "--dtype float16 keeps them exact.",
            why,
        )
        return "auto"
    return "float16"


def _is_ours(file: "GgufFile") -> bool:
    """False if it is for vllm-gguf-plugin. Refuses a file that is for neither."""
    from platform_plugins.quantization.gguf.architectures import (
        ARCHITECTURES,
        unknown_architecture,
    )
    from platform_plugins.quantization.gguf.file import naming
    from platform_plugins.quantization.gguf.vision import MMPROJ_ARCHITECTURE

    with naming(file.path):
        architecture = file.metadata.architecture
        if architecture == MMPROJ_ARCHITECTURE:
            raise CheckpointError(
                "it is an mmproj, which holds only a model's encoder. Serve the "
                "model's own GGUF file, and give this one with --mmproj."
            )
        if architecture in ARCHITECTURES:
            return True
        if _OTHER_PLUGIN in sys.modules:  # installed, and VLLM_PLUGINS allows it
            return False
        remedy = "install it"
        if find_spec(_OTHER_PLUGIN):
            remedy = "it is installed, but vLLM has not loaded it (see VLLM_PLUGINS)"
        raise CheckpointError(
            f"{unknown_architecture(file)} vllm-gguf-plugin reads other "
            f"architectures: {remedy}."
        )


def _hand_over(args: arg_utils.EngineArgs, model: str, file: "GgufFile") -> None:
    """Leaves a plain path, since vllm-gguf-plugin knows fewer kinds of name."""
    _log_handing_over(file.path, file.metadata.architecture)
    if args.model_weights == model:  # it has taken the arguments already
        args.model_weights = str(file.path)
    if args.model != model:
        return
    has_config = args.hf_config_path or not is_gguf(str(args.tokenizer or model))
    if not has_config and (source := source_of(model)):
        args.hf_config_path = source
    args.model = str(file.path)
    args.served_model_name = args.served_model_name or model


@functools.cache  # both patched methods come here
def _log_handing_over(path: Path, architecture: str) -> None:
    logger.info(
        "vllm-gguf-plugin loads %s, since vllm-platform-plugins does not read the "
        "architecture %r. It needs the original's config.json and tokenizer: beside "
        "the file, or from --tokenizer owner/original.",
        path,
        architecture,
    )


@functools.cache
def _register_quantization() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from platform_plugins.quantization.gguf.quant_config import GgufConfig

    register_quantization_config(METHOD)(GgufConfig)


@functools.cache
def _register_loader() -> None:
    from vllm.model_executor.model_loader import register_model_loader

    from platform_plugins.quantization.gguf.loader import GgufLoader

    register_model_loader(METHOD)(GgufLoader)
