"""A worker extension that shows what a model has loaded, without running it."""

import torch

from tests.support.probe import Probe

FLAGS = ("--worker-extension-cls", "tests.support.gguf_probe.WeightProbe")
ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1"}


def sample_input(size):
    return torch.randn(1, size, generator=torch.Generator().manual_seed(0)).half()


class WeightProbe(Probe):
    def probe_save_weights(self, path):
        """Plain parameters as they are, and each packed matrix times a sample input."""
        model = self.model_runner.model
        plain = {name: p.data for name, p in model.named_parameters() if p.numel()}
        products = {
            name: layer.quant_method.apply(layer, sample_input(layer.input_size))
            for name, layer in model.named_modules()
            if hasattr(layer, "qweight")
        }
        torch.save((plain, products), path)
