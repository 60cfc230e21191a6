"""What a client gets for one completion, whole or streamed, and whether it failed."""

import uuid
from dataclasses import dataclass, field

import openai

SPOILING = ("--worker-extension-cls", "tests.support.spoiling.SpoilingDevice")


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    error: str | None = None


def ask(server, prompt, max_tokens=64, spoil=None, **parameters):
    """`spoil` is a kind of tests.support.spoiling's, and its number of tokens."""
    name, reply = uuid.uuid4().hex, Reply()
    order = "spoil.{}.{}.".format(*spoil) if spoil else ""
    parameters = {"cache_salt": name, "request_id": order + name} | parameters
    try:
        answer = server.request(prompt, max_tokens, **parameters)
        for part in answer if parameters.get("stream") else [answer]:
            reply.tokens += part.choices[0].token_ids or []
            if logprobs := part.choices[0].logprobs:
                reply.logprobs += logprobs.top_logprobs
    except openai.APIError as error:
        reply.error = error.message
    return reply


def chat(question):
    """In SmolLM2's template."""
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
