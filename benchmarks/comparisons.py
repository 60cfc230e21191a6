"""The CPU platform beside its peers. Each function yields `Comparison`s."""

from contextlib import contextmanager
from functools import partial

from benchmarks import load, models
from benchmarks.cpu_serving import resident_gib
from benchmarks.peers import BatchedTransformers, llama_server
from benchmarks.report import Comparison, take_turns
from tests.support.models import GRANITE_EXPERTS, SMOLLM2
from tests.support.server import Server

STARTUP_GOAL_SECONDS = 30
serve = partial(Server, fresh=True, show_log=False)


def small_gguf(args):
    model = models.smollm2_gguf(args.folder)
    goals = {16: 1.3, 1: 0.8}
    with _beside_llama_server(args, model, model, max(goals)) as beside:
        yield from _rates_beside(beside, "135M Q4_0 / llama-server", goals)
        rates = beside(partial(load.vllm_bench_rate, model=model), 16)
        name = "The same by `vllm bench serve`, 16 at once"
        yield Comparison(name, "tokens/s", *rates, goals[16])
        times = beside(load.time_to_first_token, 2000)
        name = "135M Q4_0 / llama-server, first token of 2,000"
        yield Comparison(name, "s", *times, 1.0, less_is_better=True)


def large(args):
    gguf = models.random_q4_k_m(args.folder)
    yield from _rates(args, "1B Q4_K_M / llama-server", gguf, gguf, {1: 1.05, 16: 1.3})
    awq = models.large_awq(args.folder)
    yield from _rates(args, "1B AWQ / llama-server Q4_K_M", awq, gguf, {1: 0.9})


def experts_and_hybrid(args):
    for name, kind in (("Experts", "qwen3_moe"), ("Qwen3.5", "qwen3_5_text")):
        gguf = models.random_q4_k_m(args.folder, kind)
        yield from _rates(args, f"{name} Q4_K_M / llama-server", gguf, gguf, {1: 0.7})


def small_floats(args):
    def rates_of(model):
        with serve(model) as server:
            load.output_rate(server.url, 1, 16)
            return [load.output_rate(server.url, 1) for _ in range(args.rounds)]

    for base, presets in {"Q8_0": ["FP8_DYNAMIC"], "Q4_0": ["MXFP4", "NVFP4"]}.items():
        peer = rates_of(models.smollm2_gguf(args.folder, base))
        for preset in presets:
            rates = rates_of(models.smollm2_floats(args.folder, preset))
            name = f"135M {preset} / {base}, 1 at once"
            yield Comparison(name, "tokens/s", rates, peer, 0.8)


def unquantized(args):
    peers = [BatchedTransformers(SMOLLM2, dtype) for dtype in ("float32", "bfloat16")]
    faster = max(peers, key=lambda peer: peer.output_rate(16, 16))
    with serve(SMOLLM2) as server:
        ours = partial(load.output_rate, server.url, 16)
        ours(4)
        rates = take_turns(ours, partial(faster.output_rate, 16), args.rounds)
    yield Comparison("135M / batched Transformers, 16 at once", "tokens/s", *rates, 2.0)


def plain_experts(args):
    peer = partial(BatchedTransformers(GRANITE_EXPERTS, "float32").output_rate, 1, 64)
    with serve(GRANITE_EXPERTS, "--max-model-len", 4096) as server:
        ours = partial(load.output_rate, server.url, 1, 64)
        load.settle(server.url)
        ours()
        rates = take_turns(ours, peer, args.rounds)
    yield Comparison(
        "Granite's experts / Transformers, 1 at once", "tokens/s", *rates, 2.0
    )


def four_bits(args):
    """One vLLM at a time, so these take turns a server at a time."""

    def rates_of(model):
        with serve(model) as server:
            first = server.startup_seconds + load.time_to_first_token(server.url, 16)
            load.output_rate(server.url, 16, 4)
            return {"start": first} | {
                n: max(load.output_rate(server.url, n) for _ in "ab") for n in (1, 16)
            }

    quantized = partial(rates_of, models.smollm2_gguf(args.folder))
    runs = take_turns(quantized, partial(rates_of, SMOLLM2), -(-args.rounds // 2))
    for clients in (1, 16):
        rates = ([run[clients] for run in side] for side in runs)
        name = f"135M Q4_0 / unquantized, {clients} at once"
        yield Comparison(name, "tokens/s", *rates, 1.0)
    starts = [run["start"] for side in runs for run in side]
    name, goal = "Start-up to first answer / 30 s", [STARTUP_GOAL_SECONDS] * len(starts)
    yield Comparison(name, "s", starts, goal, 1.0, less_is_better=True)


def scaling(args):
    """Each is beside the usual size's figure, times the growth of the work."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(SMOLLM2)
    with serve(SMOLLM2, "--max-num-seqs", 160) as server:
        growth = _prefill_work(config, 4000) / _prefill_work(config, 400)
        sizes = {
            "context": ((1, 400, 1), (1, 4000, 1), growth),
            "clients": ((16, 16, 32), (160, 16, 32), 10),
        }
        load.seconds(server.url, 16, 400, 4)
        usual_memory = resident_gib(server)
        for name, (usual, tenfold, growth) in sizes.items():
            large, small = take_turns(
                partial(load.seconds, server.url, *tenfold),
                partial(load.seconds, server.url, *usual),
                -(-args.rounds // 2),
            )
            allowed = [growth * seconds for seconds in small]
            name = f"Ten times the {name} / {growth:.0f} times as long"
            yield Comparison(name, "s", large, allowed, 1.0, less_is_better=True)
        print(f"Resident: {usual_memory:.2f} GiB, then {resident_gib(server):.2f}.")


def _rates(args, name, model, gguf, goals):
    with _beside_llama_server(args, model, gguf, max(goals)) as beside:
        yield from _rates_beside(beside, name, goals)


def _rates_beside(beside, name, goals):
    """`goals` are by the number of clients."""
    for clients, goal in goals.items():
        rates = beside(load.output_rate, clients, 64)
        yield Comparison(f"{name}, {clients} at once", "tokens/s", *rates, goal)


@contextmanager
def _beside_llama_server(args, model, gguf, clients):
    with serve(model) as server, llama_server(args.llama_server, gguf, clients) as peer:
        load.settle(server.url)
        yield partial(_beside, server.url, peer, args.rounds)


def _prefill_work(config, num_tokens):
    """A layer's multiplications."""
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    widths = 2 * (heads + kv_heads) * config.head_dim + 3 * config.intermediate_size
    return num_tokens * (
        config.hidden_size * widths + heads * config.head_dim * num_tokens
    )


def _beside(url, peer_url, rounds, measure, *arguments):
    for each in (url, peer_url):
        load.output_rate(each, 1, 16)  # long enough for ours to record its step
    ours, peer = (partial(measure, each, *arguments) for each in (url, peer_url))
    return take_turns(ours, peer, rounds)
