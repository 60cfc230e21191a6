"""An embedder's vectors are sentence-transformers', or it is refused."""

import json
import shutil

import pytest
import torch
from sentence_transformers import SentenceTransformer

from tests.support import npu
from tests.support.folders import copy_of, last_line
from tests.support.machines import full
from tests.support.models import MINILM
from tests.support.server import Server

TEXTS = ["A cat sleeps.", "Rivers run down to the sea, slowly. " * 9]
SIZE = {"word_embedding_dimension": 384}


def embed(model, *flags, card=None):
    with Server(model, "--dtype=float16", *flags, card=card) as server:
        reply = server.post("/v1/embeddings", input=TEXTS).json()
    return torch.tensor([item["embedding"] for item in reply["data"]])


def gap(vectors, model):
    wanted = SentenceTransformer(str(model)).encode(TEXTS, convert_to_tensor=True)
    return ((vectors - wanted).norm(dim=1) / wanted.norm(dim=1)).max()


def with_modules(model, *added, count=None):
    modules = json.loads((model / "modules.json").read_text())[:count]
    modules += [
        {"path": f"3_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for kind in added
    ]
    (model / "modules.json").write_text(json.dumps(modules))
    return model


@pytest.mark.parametrize(
    ("settings", "card"),
    [
        ({"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False}, None),
        *(
            pytest.param(settings, card, marks=full)
            for settings, card in [
                ({"pooling_mode": "weightedmean"}, None),
                ({"pooling_mode": ["mean"]}, None),
                ({"pooling_mode_mean_sqrt_len_tokens": True}, None),
                ({"pooling_mode": ["lasttoken", "max", "cls"]}, None),
                ({"pooling_mode": ["max", "weightedmean"]}, npu.CARD),
            ]
        ),
    ],
    ids=str,
)
def test_modes_that_vllm_lacks(tmp_path, settings, card):
    model = with_modules(copy_of(MINILM, tmp_path / "m"), count=2)  # not normalized
    (model / "1_Pooling/config.json").write_text(json.dumps(SIZE | settings))
    assert gap(embed(model, card=card), model) < 0.01


@full
def test_a_missing_pooling_folder(tmp_path):
    model = copy_of(MINILM, tmp_path / "m")
    shutil.rmtree(model / "1_Pooling")
    assert gap(embed(model, "--guards=off"), MINILM) > 0.5
    words = last_line(model)
    assert "1_Pooling/config.json, which is absent" in words
    cure = words.partition("--pooler-config '")[2].partition("'")[0]
    assert gap(embed(model, "--pooler-config", cure), MINILM) < 0.01


@full
@pytest.mark.parametrize("kind", ["Dense", "LayerNorm"])
def test_a_module_that_would_be_left_out(tmp_path, kind):
    assert f"3_{kind}" in last_line(with_modules(copy_of(MINILM, tmp_path / "m"), kind))
