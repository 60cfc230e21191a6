"""The tests' files mean to llama.cpp what their source models mean to Transformers."""

import numpy as np
import pytest
import torch

from tests.support.gguf_models import FAMILIES, llama_cpp, source_model

pytestmark = pytest.mark.serverless


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_computes_the_source_models_logits(files, tmp_path, family):
    path = files.floats(family)
    prompt = "Long enough to leave a window of twenty-four tokens behind it."
    output = ("--save-logits", "--logits-output-dir", tmp_path)
    exact = ("--flash-attn", "off", "-ctk", "f32", "-ctv", "f32", "--threads", 1)
    llama_cpp("llama-debug", "--model", path, "--prompt", prompt, *output, *exact)
    tokens = np.fromfile(tmp_path / f"llamacpp-{path.stem}-tokens.bin", np.int32)
    logits = np.fromfile(tmp_path / f"llamacpp-{path.stem}.bin", np.float32)
    with torch.inference_mode():
        model = source_model(family)
        model.set_attn_implementation("eager")  # the only one with Gemma 2's cap
        expected = model(torch.tensor(tokens)[None].long()).logits[0, -1]
    torch.testing.assert_close(torch.tensor(logits), expected, atol=5e-3, rtol=0)
