"""Run as a program on the simulated machine that has vllm-ascend.

Arguments: the name of a check, and its models.
"""

import sys

import tests.support.npu.guest.machine  # noqa: F401


def configure(model, **additional):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    flags = ["--model", model, "--dtype=float16", "--enforce-eager", "--no-runaway"]
    flags += [f"--additional-config.{k}={v}" for k, v in additional.items()]
    return AsyncEngineArgs.from_cli_args(
        parser.parse_args(flags)
    ).create_engine_config()


def check_configuration(model):
    from vllm.platforms import current_platform

    from platform_plugins.host import host
    from platform_plugins.options import options_of

    config = configure(model, weight_nz_mode=2)
    assert type(current_platform).__module__ == "vllm_ascend.platform"
    assert not options_of(config).runaway
    assert list(host().obstacles(config)) == ["headroom"]
    try:
        configure(model, misspelt=1, refresh="true")
    except ValueError as error:
        assert "misspelt" in str(error)  # noqa: PT017
    else:
        raise AssertionError("its check of additional_config did not run")


def check_its_own_methods_stay(model):
    from vllm.model_executor.layers.quantization import get_quantization_config

    configure(model)
    assert get_quantization_config("compressed-tensors").__module__.startswith(
        "vllm_ascend"
    )
    assert get_quantization_config("awq").__module__.startswith("platform_plugins")


def start_worker(model):
    """Its real constructor, and its runner without the buffers that it allocates."""
    from vllm.config import set_current_vllm_config
    from vllm.utils.network_utils import get_file_store_init_method
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    config, wrapper = configure(model), WorkerWrapperBase()
    store = get_file_store_init_method()
    arguments = {"local_rank": 0, "rank": 0, "distributed_init_method": store}
    wrapper.init_worker([{"vllm_config": config, **arguments}])
    from vllm_ascend.worker.v2.model_runner import NPUModelRunner

    def init_device():
        init_worker_distributed_environment(config, 0, store, 0, "gloo")
        wrapper.worker.model_runner = object.__new__(NPUModelRunner)

    wrapper.worker.init_device = init_device
    with set_current_vllm_config(config):
        wrapper.init_device()
    return config, wrapper.worker


def check_mixins(model):
    def packages(cls):
        names = (base.__module__.partition(".")[0] for base in cls.__mro__[1:])
        return list(dict.fromkeys(names))[:3]

    config, worker = start_worker(model)
    assert worker.guards.off == {"runaway": "the options ask so"}, worker.guards.off
    classes = [type(worker), type(worker.model_runner)]
    for name in ("RecomputeScheduler", "AsyncRecomputeScheduler"):
        config.scheduler_config.scheduler_cls = (
            f"vllm_ascend.core.recompute_scheduler.{name}"
        )
        classes.append(config.scheduler_config.get_scheduler_cls())
    config.scheduler_config.scheduler_cls = None
    config.scheduler_config.async_scheduling = False
    classes.append(config.scheduler_config.get_scheduler_cls())
    assert "Balance" in classes[-1].__name__
    for cls in classes:
        assert packages(cls) == ["platform_plugins", "vllm_ascend", "vllm"], cls.__mro__


def check_preflight(model):
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.gpu import model_runner

    config, worker = start_worker(model)
    with (
        set_current_vllm_config(config),
        worker.guards.parts["preflight"].around_load(),
    ):
        loader = model_runner.get_model_loader(config.load_config)
        loaded = loader.load_model(config, config.model_config)
    assert loaded.model.layers[0].input_layernorm.bias.any()
    assert not loaded.model.norm.bias.any()


def check_experts(model):
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    config, _ = start_worker(model)
    from vllm_ascend.ops.fused_moe.routed_experts import AscendRoutedExperts

    with set_current_vllm_config(config):
        modules = get_model(vllm_config=config).modules()
    layer = next(m for m in modules if isinstance(m, AscendRoutedExperts))
    x, weights = torch.randn(3, 64).half(), torch.full((3, 2), 0.5)
    routed = (t.to("npu") for t in (x, weights, torch.tensor([[0, 1]] * 3)))
    output = layer.quant_method.apply(layer, *routed, None, None).routed_out.cpu()
    assert output.shape == x.shape
    assert output.isfinite().all()


if __name__ == "__main__":
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # which has no machine
    check, *arguments = sys.argv[1:]
    globals()[f"check_{check}"](*arguments)
    print("it holds")
