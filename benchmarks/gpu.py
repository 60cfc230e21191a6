"""The four goals for a GPU, in one run: python -m benchmarks.gpu

The server with the guards and the one without the plugins both stay up, and take turns.
Other flags go to both.
"""

import argparse
import tempfile
from functools import partial

import torch

from benchmarks import attention, load, quantized_gemm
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
NUM_TOKENS = 256
MATMUL_GOALS = {
    ("int4", "float16"): 3.2,
    ("int4", "Marlin"): 0.9,
    ("Q4_K", "float16"): 3.0,
}
SMALLEST_BATCHES = ("decode 1 x 512", "prefill 1 x 128", "mixed 64 + 8 x 256")


def matmuls():
    times = quantized_gemm.measure([1, 4, 16], ["int4", "Q4_K"])
    for (ours, peer), goal in MATMUL_GOALS.items():
        for num_tokens, layers in times.items():
            total = layers["all four"]
            if peer not in total:
                print(f"Not run: {peer}, which this card lacks.")
                break
            name = f"{ours} / {peer}, {num_tokens} at once"
            figures = [total[ours]], [total[peer]]
            yield Comparison(name, "µs", *figures, goal, less_is_better=True)


def small_attention():
    for shape in attention.SHAPES:
        if shape.name in SMALLEST_BATCHES:
            times = attention.measure(shape, torch.float16)
            name = f"Attention / vLLM's Triton, {shape.name}"
            figures = [times["ours"]], [times["vllm"]]
            yield Comparison(name, "µs", *figures, 1.0, less_is_better=True)


def serving(serve, rounds):
    with serve() as ours, serve(env={"VLLM_PLATFORM_HARDWARE": "none"}) as stock:
        assert ours.metric("vllm:guard_enabled", guard="sentinel") == 1
        for name, (clients, parameters) in LOADS.items():
            sides = [
                partial(load.output_rate, s.url, clients, NUM_TOKENS, **parameters)
                for s in (ours, stock)
            ]
            take_turns(*sides, 1)
            rates = take_turns(*sides, rounds)
            yield Comparison(f"Guards / stock vLLM, {name}", "tokens/s", *rates, 0.99)


def write_model(folder):
    """Llama 3.2 1B with random weights. A larger model hides the guards better."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(vocab_size=128_256, tie_word_embeddings=True, **LLAMA_1B)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model")
    parser.add_argument("--rounds", type=int, default=9)
    args, flags = parser.parse_known_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU, and torch sees none.")
    print(torch.cuda.get_device_name())
    for group in (matmuls, small_attention):
        for comparison in group():
            print(comparison, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or write_model(folder)
        torch.cuda.empty_cache()
        flags = ["--gpu-memory-utilization=0.35", *flags]
        serve = partial(Server, model, *flags, fresh=True, show_log=False)
        for comparison in serving(serve, args.rounds):
            print(comparison, flush=True)


if __name__ == "__main__":
    main()
