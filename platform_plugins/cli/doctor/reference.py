"""The same checkpoint under Transformers, in float32 on the CPU."""

from pathlib import Path
from typing import Any

import psutil
import torch


class Unavailable(Exception):
    """Why there is nothing to compare with."""


@torch.inference_mode()
def reference_logprobs(model_config: Any, tokens: list[int]) -> torch.Tensor:
    from transformers import AutoModelForCausalLM

    source, options = model_config.model, {}
    if (file := Path(model_config.model_weights or "")).suffix == ".gguf":
        source, options = str(file.parent), {"gguf_file": file.name}
    elif model_config.quantization:
        raise Unavailable(f"it needs other packages for {model_config.quantization}")
    trust = {"trust_remote_code": model_config.trust_remote_code}
    try:
        with torch.device("meta"):
            empty = AutoModelForCausalLM.from_config(model_config.hf_config, **trust)
        needed = 1.3 * 4 * sum(p.numel() for p in empty.parameters())
        if needed > psutil.virtual_memory().available:
            raise Unavailable(f"it would need {needed / 2**30:.0f} GiB of memory")
        model = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, attn_implementation="eager", **trust, **options
        )
    except (ImportError, KeyError, OSError, ValueError) as error:
        raise Unavailable(f"it cannot load this model ({error})") from error
    ids = torch.tensor([tokens])
    logprobs = model.eval()(ids).logits[0, :-1].log_softmax(dim=-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0]
