"""Spares a forked vLLM the work that its parent has done, or that finds nothing."""

import gc
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

# What a server imports, at once or on its way up. Some exist in one release only.
HEAVY_IMPORTS = [
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.launchers.run_batch",
    "vllm.entrypoints.anthropic.api_router",
    "vllm.entrypoints.generate.structured_decisions.api_router",
    "vllm.entrypoints.openai.responses.api_router",
    "vllm.entrypoints.scale_out.render.api_router",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.layers.quantization.online.base",
    "anyio._backends._asyncio",
    "gguf",
    "torch._inductor.codecache",
    "model_hosting_container_standards.sagemaker",
    "huggingface_hub.hf_file_system",
    "transformers.integrations.mistral.tokenizer",
    "transformers.models.llama.modeling_llama",
    "uvicorn.protocols.websockets.auto",
]
HEAVY_IMPORTS_ON_A_CARD = [
    "vllm.compilation.backends",
    "flashinfer",
    "sympy.tensor.tensor",
    "tilelang",
    "tests.support.cards.compiler_keys",
]


def start_quickly():
    from vllm.model_executor.models import registry
    from vllm.triton_utils import dispatcher

    # A collection would touch, and so copy, every page that came from the parent.
    gc.freeze()
    gc.unfreeze = lambda: None
    # vLLM would import itself again in a subprocess, to look at the model's class.
    registry._run_in_subprocess = lambda inspect: inspect()
    dispatcher._rebind_impls = partial(_rebind_in_vllm, dispatcher._rebind_impls)


def share_compiled_cpp(folder):
    """vLLM gives Inductor a new cache for each model, where it would take 15 s to try
    the compiler and build the same kernels again. A file is named by its hash."""
    from torch._inductor import codecache

    stock = codecache.write

    def write(content, extension, *args, **kwargs):
        if extension.endswith("cpp"):
            kwargs["specified_dir"] = folder
        return stock(content, extension, *args, **kwargs)

    codecache.write = write


def _rebind_in_vllm(rebind, replacements):
    """It would look for a replaced kernel in every module of torch and Transformers."""
    modules = {
        name: module
        for name, module in list(sys.modules.items())
        if "vllm" in name or "_plugin" in name
    }
    with mock.patch(f"{rebind.__module__}.sys", SimpleNamespace(modules=modules)):
        rebind(replacements)
