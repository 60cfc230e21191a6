"""`python -m tests.support.cards.describe JSON` prints, for each named set of engine
arguments, what vLLM resolves and builds on the card that `SIMULATED_CARD` names."""

import dataclasses
import json
import logging
import multiprocessing
import sys
from logging.handlers import BufferingHandler

import tests.support.cards.machine  # noqa: F401
from tests.support.quick_start import start_quickly


def flatten(value, path=""):
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    elif dataclasses.is_dataclass(value):
        value = {
            f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)
        }
    if not isinstance(value, dict):
        return {path: repr(value)}
    return {
        leaf: text
        for key, item in value.items()
        for leaf, text in flatten(item, f"{path}.{key}".lstrip(".")).items()
    }


def describe(arguments):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.attention.selector import get_attn_backend

    try:
        config = EngineArgs(**arguments).create_engine_config()
        model = config.model_config
        with set_current_vllm_config(config):
            found = {"config": flatten(config)}
            if not model.use_mla:
                backend = get_attn_backend(model.get_head_size(), model.dtype, "auto")
                found["attention"] = backend.get_name()
            return found | (build(config) if config.quant_config else {})
    except ValueError as error:
        return {"error": str(error)}


def build(config):
    """The kernels of the model's layers, as vLLM names them, and what we log."""
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_inspection import collect_layer_backends
    from vllm.platforms import current_platform
    from vllm.utils.network_utils import get_file_store_init_method
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

    from platform_plugins.guards.audit.remedies import remedies
    from platform_plugins.guards.shared.tracing import find_layers
    from platform_plugins.quantization import registration

    init_worker_distributed_environment(
        config, 0, get_file_store_init_method(), 0, "gloo"
    )
    registration.prepare_worker(config)
    current_platform.prepare_worker(config)
    with set_default_torch_dtype(config.model_config.dtype):
        model = initialize_model(config)
    logging.getLogger("vllm.platform_plugins").addHandler(log := BufferingHandler(99))
    current_platform.report_sums(config, model)
    names = {layers.backend for layers in collect_layer_backends(model)}
    layers = find_layers(model, config.compilation_config.static_forward_context)
    return {
        "kernels": sorted(names),
        "log": [record.getMessage() for record in log.buffer],
        "remedies": [remedy.flag for remedy in remedies(config, layers)],
    }


def check_attention(every_case):
    """`selftest`'s rows for vLLM's own backends, on a few cases or on all."""
    import torch

    from platform_plugins.attention import stock as stock_attention
    from platform_plugins.kernels.conformance.runner import run_check

    wanted = ("head 80, groups of 3", "window over NaN", "NaN in unused slots, decode")
    checks = stock_attention.checks(torch.device("cpu"))
    chosen = [c for c in checks if c.dtype == torch.float16]
    chosen = [c for c in chosen if every_case or c.case in wanted]
    results = zip(chosen, map(run_check, chosen), strict=True)
    return [
        (c.implementation, r.status.name, r.traceback or r.reason) for c, r in results
    ]


def main():
    import vllm.model_executor.models.transformers
    import vllm.v1.worker.gpu.model_runner  # noqa: F401
    from vllm.platforms import current_platform

    start_quickly()
    found = {"platform": type(current_platform).__name__}
    for name, case in json.loads(sys.argv[1]).items():
        # A process each, since a worker's choices last as long as it does.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            job = check_attention if name == "selftest" else describe
            found[name] = pool.apply(job, [case])
    print("\n" + json.dumps(found))


if __name__ == "__main__":
    main()
