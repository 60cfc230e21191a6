"""Transformers in float32, as the judge of what a server answered."""

from functools import lru_cache

import torch

# The largest gap in logprob from float32 that rounding explains. A wrong position,
# mask or head gives gaps of whole units.
TOLERANCE = {"float32": 2e-3, "float16": 0.08, "bfloat16": 0.5}


@lru_cache(maxsize=2)
def reference_model(path):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager"
    ).eval()


@torch.inference_mode()
def reference_logits(path, prompt, answer):
    """[len(answer), vocab_size]: the logits that each token of `answer` came from."""
    tokens = torch.tensor([[*prompt, *answer][:-1]])
    return reference_model(str(path))(tokens, logits_to_keep=len(answer)).logits[0]


def assert_greedy(path, choice, dtype, tolerance=None):
    """Each token is Transformers' choice or nearly ties with it, at its logprob."""
    tolerance = tolerance or TOLERANCE[dtype]
    assert choice.token_ids
    logits = reference_logits(path, choice.prompt_token_ids, choice.token_ids)
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, torch.tensor(choice.token_ids)[:, None])[:, 0]
    assert (logprobs.amax(-1) - chosen).max() <= tolerance, choice.token_ids
    if choice.logprobs is not None:
        served = torch.tensor(choice.logprobs.token_logprobs)
        assert (served - chosen).abs().max() <= tolerance, served - chosen


def mean_kl(path, server, text):
    """From float32's distribution to the server's, over every position of `text`.

    The server needs `--max-logprobs`. The tokens past its top 64 count as one.
    """
    choice = server.complete(text, 1, prompt_logprobs=64)
    prompt = choice.prompt_token_ids
    expected = reference_logits(path, prompt[:1], prompt[1:]).double().softmax(-1)
    divergences = []
    for p, served in zip(expected, choice.prompt_logprobs[1:], strict=True):
        p = p[[int(token) for token in served]]
        q = torch.tensor([x["logprob"] for x in served.values()]).double().exp()
        p, q = (torch.cat([x, (1 - x.sum()).clamp(min=1e-6)[None]]) for x in (p, q))
        divergences.append((p * (p / q).log()).sum())
    return float(torch.stack(divergences).mean())
