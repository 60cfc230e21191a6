"""What a runner keeps to repeat a step quickly: compiled code, graphs and replay.

Each holds the model's Python numbers as they were, and vLLM never checks them again.
"""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from vllm.compilation import backends
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphWrapper
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.compilation.wrapper import reset_compile_wrapper
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from platform_plugins.envs import key_compiled_code
from platform_plugins.host import host
from platform_plugins.log import get_logger
from platform_plugins.mixing import replaced

logger = get_logger(__name__)


class StepCache:
    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner = runner
        self._built_for: object = None
        self._wanted: object = None
        self._bypassing = ExitStack()
        self.is_stale = False

    def build_for(self, constants: object) -> None:
        """Says what the code that vLLM compiles next will hold."""
        self._built_for = self._wanted = constants
        key_compiled_code("CONSTANTS", constants)

    @contextmanager
    def bypass(self) -> Iterator[None]:
        """Steps inside run the model's own Python."""
        runner = self._runner
        with ExitStack() as stack:
            for module in self._compiled_modules():
                stack.enter_context(replaced(module, "do_not_compile", True))
            if runner.compilation_config.mode:  # vLLM also compiles single layers
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # A draft's graphs too, which expect the target's padded batch.
            for graphs in self._graph_managers():
                stack.enter_context(replaced(graphs, "_graphs_captured", False))
            if (replay := getattr(runner, "replay", None)) is not None:
                replay.forget()  # the CPU's counterpart of graphs
                stack.callback(replay.forget)
            yield

    def invalidate(self, constants: object) -> None:
        """Bypasses the cache for as long as it holds other constants than these."""
        self._wanted = constants
        config = self._runner.compilation_config
        is_cached = bool(config.mode or config.cudagraph_mode)
        self._bypassing.close()
        self._bypassing.enter_context(self.bypass())
        self.is_stale = is_cached and constants != self._built_for
        if not self.is_stale:
            self._bypassing.close()

    def recapture(self) -> Iterator[None]:
        """Rebuilds a stale cache. No step may run until this is exhausted.

        It pauses half way, since vLLM gives a worker five minutes for each call.
        """
        if not self.is_stale:
            return
        logger.warning("Requests wait while the model is compiled and captured again.")
        runner, wanted = self._runner, self._wanted
        self._bypassing.close()
        self.is_stale = False
        try:
            self.build_for(wanted)
            self._release_graphs()
            self._compile()
            yield
            if runner.compilation_config.cudagraph_mode:
                with set_current_vllm_config(runner.vllm_config):
                    runner.capture_model()
        except Exception:
            logger.exception("That failed, so the model runs uncompiled and slower.")
            self._built_for = object()
            self.invalidate(wanted)
        else:
            logger.info("The model runs at its full speed again.")

    def _release_graphs(self) -> None:
        if not self._runner.compilation_config.cudagraph_mode:
            return
        # torch refuses to capture into a pool whose graphs have all been freed.
        pool = current_platform.graph_pool_handle()
        type(current_platform)._global_graph_pool = pool
        for graphs in self._graph_managers():
            graphs.release_graphs()
            graphs.pool = pool
        for kind in (CUDAGraphWrapper, BreakableCUDAGraphWrapper):
            kind.clear_all_graphs()
            for wrapper in kind._all_instances:
                wrapper.graph_pool = pool
        host().release_graphs(pool)
        gc.collect()
        torch.accelerator.empty_cache()

    def _compile(self) -> None:
        runner = self._runner
        for module in self._compiled_modules():
            with (
                set_current_vllm_config(module.vllm_config),
                replaced(backends, "model_tag", module._compile_tag),
            ):
                reset_compile_wrapper(module)
        with set_current_vllm_config(runner.vllm_config):
            # The call that compiles it at start-up.
            runner._dummy_run(
                runner.max_num_tokens, skip_attn=True, is_profile=True, skip_eplb=True
            )

    def _compiled_modules(self) -> list[Any]:
        """The target's. A draft's code holds nothing that we change."""
        modules = self._runner.get_model().modules()
        return [m for m in modules if vars(m).get("do_not_compile") is False]

    def _graph_managers(self) -> list[CudaGraphManager]:
        owners = filter(None, (self._runner, self._runner.speculator))
        held = (value for owner in owners for value in vars(owner).values())
        return [value for value in held if isinstance(value, CudaGraphManager)]
