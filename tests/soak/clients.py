"""The kinds of request in a soak. Each raises if the reply is not what it should be,
and returns any greedy answer, which is judged later."""

import base64
import io
import json
import re
from types import SimpleNamespace

import jsonschema
import requests
import torch

from tests.support.models import VOCAB_SIZE, random_prompt

_PREFIXES = [random_prompt(40, seed) for seed in range(4)]
_REGEX = r"[a-f]{2,6}(, [0-9]{1,3}){2}"
_SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["S", "M", "L"]}, "sold": {"type": "boolean"}},
    "required": ["size", "sold"],
    "additionalProperties": False,
}
torch.save(torch.full((3, 64), torch.inf), _saved := io.BytesIO())
_NOT_FINITE = base64.b64encode(_saved.getvalue()).decode()
_MALFORMED = [
    b'{"prompt": "cut sho',
    b"\xff\xfe\x00",
    b"[]",
    *(
        json.dumps({"prompt": "hello"} | change).encode()
        for change in (
            {"prompt": [VOCAB_SIZE + 5]},
            {"prompt": [1] * 5000},
            {"prompt": ""},
            {"max_tokens": -1},
            {"temperature": "warm"},
            {"top_p": 2},
            {"logit_bias": {"-3": 1}},
            {"allowed_token_ids": [256], "min_tokens": 2},
            {"structured_outputs": {"regex": "(a"}},
            {"structured_outputs": {"json": {"$ref": "#"}}},
            {"structured_outputs": {"json": {"type": "array", "minItems": 10**9}}},
            {"structured_outputs": {"regex": "a"}, "use_beam_search": True},
            {"top_k": 2**64},
            {"stop": ["\ud800"]},
            {"prompt": None, "prompt_embeds": _NOT_FINITE},
            {"structured_outputs": {"json": '{"type": '}},
        )
    ),
]
_GREEDY = {"logprobs": 0, "ignore_eos": True}


def _prompt(chance, longest=80):
    own = random_prompt(chance.randrange(longest), chance.random())
    return chance.choice(_PREFIXES) + own


def plain(server, chance):
    return server.complete(_prompt(chance), chance.randint(1, 16), **_GREEDY)


def long_prompt(server, chance):
    prompt = _prompt(chance, 300) + random_prompt(600, chance.random())
    return server.complete(prompt, 4, **_GREEDY)


def stream(server, chance):
    prompt, length = _prompt(chance), chance.randint(2, 16)
    chunks = server.request(prompt, length, stream=True, ignore_eos=True)
    tokens = [token for chunk in chunks for token in chunk.choices[0].token_ids]
    assert len(tokens) == length, tokens
    return SimpleNamespace(prompt_token_ids=prompt, token_ids=tokens, logprobs=None)


def regex(server, chance):
    text = _sampled(server, chance, {"regex": _REGEX})
    assert re.fullmatch(_REGEX, text), text


def schema(server, chance):
    text = _sampled(server, chance, {"json": _SCHEMA, "disable_any_whitespace": True})
    jsonschema.validate(json.loads(text), _SCHEMA)


def _sampled(server, chance, grammar):
    sampling = {"temperature": 0.8, "top_p": 0.9, "seed": chance.randrange(1 << 30)}
    choice = server.complete(
        _prompt(chance), 64, structured_outputs=grammar, **sampling
    )
    assert choice.finish_reason == "stop", choice
    return choice.text


def cancelled(server, chance):
    with server.request(_prompt(chance), 800, stream=True, ignore_eos=True) as chunks:
        for _ in zip(range(chance.randrange(4)), chunks, strict=False):
            pass


def malformed(server, chance):
    body, headers = chance.choice(_MALFORMED), {"Content-Type": "application/json"}
    url = f"{server.url}/v1/completions"
    reply = requests.post(url, body, headers=headers, timeout=300)
    assert reply.status_code == 400, (body[:80], reply.status_code, reply.text)


WEIGHTS = {
    plain: 5,
    stream: 5,
    long_prompt: 1,
    regex: 2,
    schema: 2,
    cancelled: 3,
    malformed: 2,
}
