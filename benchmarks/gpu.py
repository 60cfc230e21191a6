"""`vllm serve` with the guards, beside the same vLLM without the plugins.

Run on a GPU: python -m benchmarks.gpu_serving

Both servers stay up and take turns. Other flags go to both.
"""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from benchmarks import load
from benchmarks.models import LLAMA_1B
from benchmarks.report import Comparison, take_turns
from tests.support.models import byte_tokenizer
from tests.support.server import Server

SAMPLED = {"temperature": 0.8, "top_p": 0.95}
LOADS = {
    "1 client": (1, {}),
    "1 client, sampled": (1, SAMPLED),
    "32 clients": (32, {}),
    "32 clients, sampled": (32, SAMPLED),
}


def write_model(folder: Path) -> Path:
    """Llama 3.2 1B with random weights. A larger model hides the guards better."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(vocab_size=128_256, tie_word_embeddings=True, **LLAMA_1B)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model")
    parser.add_argument("--rounds", type=int, default=9)
    args, flags = parser.parse_known_args()
    flags = ["--gpu-memory-utilization=0.35", *flags]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = args.model or write_model(folder)
        serve = partial(Server, model, *flags, fresh=True, show_log=False)
        ours = stack.enter_context(serve())
        stock = stack.enter_context(serve(env={"VLLM_PLATFORM_HARDWARE": "none"}))
        assert ours.metric("vllm:guard_enabled", guard="sentinel") == 1
        for name, (clients, parameters) in LOADS.items():
            sides = [
                partial(load.output_rate, server.url, clients, 256, **parameters)
                for server in (ours, stock)
            ]
            take_turns(*sides, 1)
            rates = take_turns(*sides, args.rounds)
            name = f"Guards / stock vLLM, {name}"
            print(Comparison(name, "tokens/s", *rates, 0.99), flush=True)


if __name__ == "__main__":
    main()
