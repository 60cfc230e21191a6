"""A patch: vLLM's CPU router drops the bias of a softmax over ungrouped experts, so
ERNIE 4.5 would be served by the wrong ones. Delete it when that router applies it."""

from functools import cache
from typing import Any

from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

from platform_plugins.mixing import Stock, patch


@cache
def apply_routing_biases() -> None:
    @patch(CPURouter, "__init__")
    def route_as_one_group(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if (
            self.scoring_func == "softmax"
            and self.e_score_correction_bias is not None
            and not (self.use_grouped_topk or self.custom_routing_function)
        ):
            # The grouped path applies it, and one group is the same as none.
            self.use_grouped_topk = True
            self.num_expert_group = self.topk_group = 1
