"""The same checkpoint under Transformers, in float32 on the CPU."""

from pathlib import Path

import psutil
import torch


class Unavailable(Exception):
    """Why there is nothing to compare with."""


@torch.inference_mode()
def reference_logprobs(
    tokens: list[int],
    model: str,
    weights: str,
    revision: str | None,
    quantization: str | None,
    trust_remote_code: bool,
    changes: list[str],
) -> list[float]:
    from transformers import AutoConfig, AutoModelForCausalLM

    source, options = model, {"revision": revision}
    if (file := Path(weights)).suffix == ".gguf":
        source, options = str(file.parent), {"gguf_file": file.name}
    elif quantization:
        raise Unavailable(f"it needs other packages for {quantization}")
    if changes:
        raise Unavailable(f"it has no {' or '.join(changes)}")
    trust = {"trust_remote_code": trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(model, revision=revision, **trust)
        with torch.device("meta"):
            empty = AutoModelForCausalLM.from_config(config, **trust)
        needed = 1.3 * 4 * sum(p.numel() for p in empty.parameters())
        if needed > psutil.virtual_memory().available:
            raise Unavailable(f"it would need {needed / 2**30:.0f} GiB of memory")
        loaded = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, attn_implementation="eager", **trust, **options
        )
    except (ImportError, KeyError, OSError, ValueError) as error:
        raise Unavailable(f"it cannot load this model ({error})") from error
    ids = torch.tensor([tokens])
    logprobs = loaded.eval()(ids).logits[0, :-1].log_softmax(dim=-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist()
