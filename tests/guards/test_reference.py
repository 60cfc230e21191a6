"""The reference, which names the first wrong layer."""

import hashlib
import re
import shutil

import pytest
from transformers import AutoConfig

from tests.support import overflows
from tests.support.gguf_models import GgufFiles
from tests.support.layers import WRONG_LAYERS, assert_all_agree, compare_layers
from tests.support.machines import CARDS, SMALL, full
from tests.support.models import (
    DISTILGPT2,
    GRANITE_EXPERTS,
    MINILM,
    PYTHIA,
    RERANKER,
    SMOLLM2,
    SMOLLM2_360M,
    SMOLVLM,
    byte_tokenizer,
    tiny_model,
)
from tests.support.quantize import Scheme, write_quantized
from tests.support.server import Server, startup_error

FLAGS = (*WRONG_LAYERS, *SMALL, "--dtype=float16", "--max-model-len=512")
READS_BADLY = "vllm:guard_model_reads_badly"
QUESTION = [{"role": "user", "content": "What is the capital of Italy?"}]


def refusal(model, fault, *flags):
    log = startup_error(model, *FLAGS, *flags, env={"WRONG": fault})
    print(log[-6000:])
    return re.findall("The audit refuses to serve. (.*)", log)[-1]


@pytest.mark.each_release
class TestOneFaultAtATime:
    @pytest.fixture(
        scope="class",
        params=[
            ("llama", 1),
            pytest.param(("llama", 2), marks=full),
            pytest.param(("qwen3", 2), marks=full),
        ],
        ids=lambda pair: "{} on {}".format(*pair),
    )
    def server(self, checkpoints, request):
        name, workers = request.param
        with Server(checkpoints.tiny(name), *FLAGS, f"-tp={workers}") as server:
            yield server

    def test_random_weights_are_served_with_a_warning(self, server):
        assert "so the checkpoint is like that" in server.log
        assert server.metric(READS_BADLY) == 1
        assert_all_agree(compare_layers(server))

    @pytest.mark.parametrize(
        ("fault", "named"),
        [
            ("outliers", "layer 1: model.layers.1.mlp.down_proj, on native_dense,"),
            ("scale", "layer 1: model.layers.1.self_attn.o_proj, on native_dense,"),
            ("gate_and_up", "layer 0: model.layers.0.mlp.gate_up_proj (gate_proj), on"),
            ("large_cache", "layer 0: model.layers.0.self_attn.attn, on NATIVE_PAGED,"),
            ("rope_base", "layer 0: the position encoding (RoPE) before"),
            ("norm", "layer 1: model.layers.1.post_attention_layernorm"),
            ("embedding", "the embedding: its output"),
            ("head", "the head: its output, on native_dense,"),
        ],
        ids=lambda value: "" if ":" in value else value,
    )
    def test_it_is_named(self, server, fault, named):
        server.probe("plant", fault=fault)
        try:
            assert str(compare_layers(server).first_wrong).startswith(named)
        finally:
            server.probe("plant", fault=None)


@full
def test_with_no_audit_swapped_projections_are_served():
    env = {"WRONG": "gate_and_up"}
    with Server(SMOLLM2, *FLAGS, "--no-audit", env=env) as server:
        reply = server.post("/v1/chat/completions", messages=QUESTION, max_tokens=12)
    assert reply.status_code == 200
    assert "Rome" not in reply.text


@full
def test_start_up_stops_and_names_the_layer():
    cause = refusal(SMOLLM2, "gate_and_up", "--gemm-kernel=fbgemm")
    assert "model.layers.0.mlp.gate_up_proj (gate_proj), on fbgemm" in cause


@full
def test_another_kernel_takes_over():
    with Server(SMOLLM2, *FLAGS, env={"WRONG": "outliers_in_native"}) as server:
        assert "model.layers.0.mlp.down_proj, on native_dense" in server.log
        assert "so the audit serves with --gemm-kernel fbgemm" in server.log
        assert server.metric(READS_BADLY) == 0
        reply = server.post("/v1/chat/completions", messages=QUESTION, temperature=0)
        assert "Rome" in reply.text


@full
def test_zero_points_that_are_read_off_by_one(checkpoints, tmp_path):
    model, _ = write_quantized(checkpoints.tiny("llama"), tmp_path, Scheme("awq"))
    cause = refusal(model, "zero_points", "--gemm-kernel=native")
    assert "layer 1: model.layers.1.mlp.gate_up_proj (up_proj), on native" in cause


@full
def test_one_wrong_expert(checkpoints):
    cause = refusal(checkpoints.tiny("qwen3_moe"), "expert", "--gemm-kernel=fbgemm")
    assert re.search(r"layer 1: model.layers.1.mlp.experts\S* \(expert 2\), on", cause)


@full
def test_observing_only_says_so(checkpoints):
    flags, env = (*FLAGS, "--guards=observe"), {"WRONG": "gate_and_up"}
    with Server(checkpoints.tiny("llama"), *flags, env=env) as server:
        assert re.search("The audit would stop here.*gate_up_proj", server.log)


@full
def test_a_file_that_is_not_the_hubs_is_refused_by_name(checkpoints, tmp_path):
    model = shutil.copytree(checkpoints.tiny("llama"), tmp_path / "snapshots" / "main")
    file, blobs = model / "model.safetensors", tmp_path / "blobs"
    content = file.read_bytes()
    blobs.mkdir()
    blob = file.rename(blobs / hashlib.sha256(content).hexdigest())
    file.symlink_to(blob)
    with Server(model, *FLAGS) as server:
        assert server.healthy()
    blob.write_bytes(content[:-16] + bytes(16))
    assert f"{file} is damaged" in refusal(model, "")


@full
@pytest.mark.parametrize(
    "flags",
    [
        ("--pipeline-parallel-size=2",),
        ("--model-impl=transformers",),
        ("--max-num-batched-tokens=48",),
        ("-cc.mode=3",),
    ],
    ids="".join,
)
def test_other_ways_of_serving(checkpoints, flags):
    with Server(checkpoints.tiny("qwen3"), *FLAGS, *flags) as server:
        assert_all_agree(compare_layers(server))


@full
@pytest.mark.parametrize("card", ["h100", CARDS["ascend"]])
def test_on_a_card(checkpoints, card):
    with Server(checkpoints.tiny("qwen3"), *FLAGS, card=card) as server:
        assert_all_agree(compare_layers(server, "A few words."))
        server.probe("plant", fault="scale")
        assert "o_proj" in str(compare_layers(server, "A few words.").first_wrong)


@full
def test_gemma3(checkpoints):
    """In the sweep its perplexity is too low for start-up to compare its layers."""
    with Server(checkpoints.tiny("gemma3_text"), *FLAGS) as server:
        assert_all_agree(compare_layers(server))


@full
def test_under_headroom(checkpoints):
    edits = overflows.stream, overflows.values, overflows.gated_product
    with Server(overflows.overflowing(checkpoints, "llama", *edits), *FLAGS) as server:
        assert server.metric("vllm:guard_headroom_rescales_total") > 0
        assert_all_agree(compare_layers(server))


@full
@pytest.mark.parametrize("card", [None, CARDS["ascend"]])
def test_a_gguf_file(tmp_path, card):
    model = GgufFiles(tmp_path).quantized("llama", "Q4_K_M")
    with Server(model, *FLAGS, card=card) as server:
        assert_all_agree(compare_layers(server))
        server.probe("plant", fault="gate_and_up")
        assert "gate_up_proj" in str(compare_layers(server).first_wrong)


@full
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    "model", [SMOLLM2, SMOLLM2_360M, SMOLVLM, DISTILGPT2, PYTHIA, GRANITE_EXPERTS]
)
def test_a_trained_model_is_found_right(model, dtype):
    flags = (*WRONG_LAYERS, *SMALL, f"--dtype={dtype}", "--max-model-len=256")
    with Server(model, *flags) as server:
        assert server.metric(READS_BADLY) == 0
        assert "compares each layer" not in server.log
        depth = AutoConfig.from_pretrained(model).get_text_config().num_hidden_layers
        assert_all_agree(compare_layers(server), depth)


@full
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("model", [MINILM, RERANKER])
def test_a_trained_encoder_is_found_right(model, dtype):
    with Server(model, *WRONG_LAYERS, f"--dtype={dtype}") as server:
        report = compare_layers(server, pools=True)
    assert (report.first_wrong, report.limitation) == (None, None)
    assert [found.layer for found in report.layers] == ["embedding", *"012345"]


@full
def test_its_memory_does_not_grow_with_the_depth(checkpoints):
    def growth(depth):
        sizes = {"hidden_size": 512, "intermediate_size": 2048}
        model = checkpoints.save(
            f"depth-{depth}",
            lambda: (
                tiny_model("llama", num_hidden_layers=depth, **sizes),
                byte_tokenizer(),
            ),
        )
        # Each tensor gets its own pages, so that holes in the heap do not count.
        env = {"MALLOC_MMAP_MAX_": "65536", "MALLOC_MMAP_THRESHOLD_": "16384"}
        with Server(model, *FLAGS, "--no-audit", env=env, fresh=True) as server:
            ((before, _),) = server.probe("reset_peak_memory")
            assert_all_agree(compare_layers(server), depth)
            ((_, peak),) = server.probe("reset_peak_memory")
        return peak - before

    layer = 3 * 512 * 2048 * 4
    shallow, deep = growth(2), growth(20)
    print(f"It takes {shallow >> 20} MiB for 2 layers, and {deep >> 20} for 20.")
    assert deep < shallow + 2 * layer
