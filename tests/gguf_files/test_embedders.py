"""A GGUF embedder's vectors are llama.cpp's."""

import numpy as np
import pytest
import torch
from gguf import Keys, PoolingType

from tests.support.folders import last_line
from tests.support.gguf_models import contents, llama_cpp
from tests.support.gguf_writer import write_gguf
from tests.support.machines import SMALL, full
from tests.support.server import Server

TEXT = "Rivers run down to the sea."


def embedder(folder, family, pooling, preset, **changes):
    """It has no head, as Qwen3-Embedding has none."""
    fields, tensors = contents(family)
    tensors.pop("output.weight", None)
    fields |= {Keys.LLM.POOLING_TYPE: int(pooling)} | changes
    floats = write_gguf(folder / "floats.gguf", fields, tensors)
    llama_cpp("llama-quantize", floats, folder / "model.gguf", preset, 2)
    return folder / "model.gguf"


@pytest.mark.parametrize(
    ("family", "pooling", "preset", "is_causal", "flags"),
    [
        ("qwen3", PoolingType.MEAN, "Q8_0", True, ()),
        *(
            pytest.param(*case, marks=full)
            for case in [
                ("qwen3", PoolingType.LAST, "Q8_0", True, ("--runner=pooling",)),
                ("qwen3", PoolingType.MEAN, "F16", True, ("--runner=pooling",)),
                ("qwen2", PoolingType.MEAN, "Q8_0", True, ("--convert=embed",)),
                ("llama", PoolingType.CLS, "Q8_0", False, ()),
            ]
        ),
    ],
)
def test_vectors(env, tmp_path, family, pooling, preset, is_causal, flags):
    causal = {Keys.Attention.CAUSAL: is_causal}
    path = embedder(tmp_path, family, pooling, preset, **causal)
    # llama-embedding prints through a log that loses text on a busy machine.
    output = ("--embedding", "--save-logits", "--logits-output-dir", tmp_path)
    llama_cpp("llama-debug", "--model", path, "--prompt", TEXT, *output)
    saved = tmp_path / f"llamacpp-{path.stem}-embeddings.bin"
    wanted = torch.tensor(np.fromfile(saved, np.float32))
    with Server(path, *SMALL, *flags, env=env) as server:
        (item,) = server.post("/v1/embeddings", input=TEXT).json()["data"]
    # llama.cpp rounds its activations to 8 bits. Another mode is about 1 away.
    assert (torch.tensor(item["embedding"]) - wanted).norm() < 0.06


@full
def test_a_reranker(env, tmp_path):
    path = embedder(tmp_path, "qwen3", PoolingType.RANK, "F16")
    assert "qwen3.pooling_type is 4" in last_line(path, env=env)
