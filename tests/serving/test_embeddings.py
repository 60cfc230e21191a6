"""An encoder's vectors match Transformers', and one that is not finite is an error."""

import openai
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from tests.support.machines import full, is_interpreted, on
from tests.support.models import MINILM
from tests.support.server import PROBE, Server

FLAGS = ("--dtype", "float16", "--max-num-batched-tokens", 256, *PROBE)
TEXTS = ["A cat sleeps.", "A dog barks.", "Rivers run down to the sea, slowly. " * 9]
LAYER = "model.encoder.layer.3.output.dense"


@torch.inference_mode()
def expected(text):
    tokens = AutoTokenizer.from_pretrained(MINILM)(text, return_tensors="pt")
    mean = AutoModel.from_pretrained(MINILM)(**tokens).last_hidden_state[0].mean(dim=0)
    return mean / mean.norm()


def embed(server, texts):
    reply = server.client.embeddings.create(model=MINILM, input=texts)
    return torch.tensor([item.embedding for item in reply.data])


@on()
def test_vectors_are_right_or_an_error(card):
    texts = TEXTS[: 1 if is_interpreted(card) else 3]
    wanted = torch.stack([expected(text) for text in texts])
    with Server(MINILM, *FLAGS, card=card) as server:
        assert (embed(server, texts) - wanted).norm(dim=1).max() < 0.01
        server.probe("corrupt_weight", name=f"{LAYER}.bias")
        assert (embed(server, texts) - wanted).norm(dim=1).max() < 0.01
        assert server.metric("vllm:guard_recomputations_total") >= 1
        server.probe("corrupt_weight", name=f"{LAYER}.bias", steps=100)
        with pytest.raises(openai.InternalServerError, match=f"pooled output.*{LAYER}"):
            embed(server, texts[:1])
        assert server.healthy()


@full
def test_with_the_guards_off_a_vector_is_nan():
    with Server(MINILM, *FLAGS, "--guards", "off") as server:
        server.probe("corrupt_layer", name=LAYER)
        assert embed(server, TEXTS[:1]).isnan().all()
