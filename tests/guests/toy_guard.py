"""A whole guard: it fails a request that has the token 13, and counts the layers."""

from dataclasses import dataclass

from vllm.exceptions import VLLMValidationError

from platform_plugins.guards import GUARDS
from platform_plugins.guards.base import (
    ApiPart,
    Guard,
    Metric,
    SchedulerPart,
    WorkerPart,
)

LAYERS = Metric("vllm:guard_toy_layers", "The model's layers, as a worker sees them.")
GUARD = Guard(
    "toy",
    api=f"{__name__}:ToyApi",
    scheduler=f"{__name__}:ToyScheduler",
    worker=f"{__name__}:ToyWorker",
    needs=("sentinel",),
    metrics=(LAYERS,),
)


def register():
    GUARDS.append(GUARD)


@dataclass
class Layers:
    count: int


class ToyApi(ApiPart):
    def check_params(self, params):
        if params.max_tokens == 13:
            raise VLLMValidationError("An unlucky length.")


class ToyScheduler(SchedulerPart):
    _has_counted = False

    def inspect_output(self, output, orders):
        for request in map(self.scheduler.requests.get, output.req_ids):
            if request and not request.is_finished() and 13 in request.prompt_token_ids:
                self.scheduler.fail_request(request, "parameters", "An unlucky token.")

    def take_report(self, orders, findings):
        if not self._has_counted:  # any guard may ask for a report
            self.dispatcher.count(LAYERS, amount=findings.read(Layers).count)
        self._has_counted = True


class ToyWorker(WorkerPart):
    def add_findings(self, orders, findings):
        findings.put(Layers(len(self.runner.get_model().model.layers)))
