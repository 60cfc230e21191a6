"""What differs when vllm-ascend is the platform, and we are its guest."""

from pkgutil import resolve_name
from typing import Any

from platform_plugins.host import Host
from platform_plugins.quantization import registration
from platform_plugins.quantization.errors import CheckpointError


class VllmAscend(Host):
    @classmethod
    def prepare_worker(cls, vllm_config: Any) -> None:
        is_ours = vllm_config.model_config.quantization in registration.taken
        if is_ours and vllm_config.parallel_config.enable_expert_parallel:
            raise CheckpointError(
                "vllm-ascend sends tokens to other ranks only for its own expert "
                "kernels, which cannot read this format. Remove "
                "--enable-expert-parallel."
            )

    @classmethod
    def obstacles(cls, vllm_config: Any) -> dict[str, str]:
        if (
            resolve_name("vllm_ascend.ascend_config:get_ascend_config")().weight_nz_mode
            < 2
        ):
            return {}
        return {"headroom": "weight_nz_mode=2 keeps the weights in the vendor's layout"}

    @classmethod
    def release_graphs(cls, pool: Any) -> None:
        module = "vllm_ascend.compilation.acl_graph"
        for wrapper in resolve_name(f"{module}:_acl_graph_wrappers"):
            wrapper.concrete_aclgraph_entries.clear()
            wrapper.first_run_finished, wrapper.graph_pool = False, pool

    @classmethod
    def experts_result(cls, output: Any) -> Any:
        module = "vllm_ascend.ops.fused_moe.moe_comm_method"
        return resolve_name(f"{module}:FusedExpertsResult")(routed_out=output)
