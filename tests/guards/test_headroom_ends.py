"""Headroom before the first block and after the last: vision towers, and the head."""

import pytest
from PIL import Image

from tests.guards.test_headroom import HALF, check, factors_of
from tests.serving.test_reductions import PROMPT, huge_logits
from tests.support import towers
from tests.support.machines import SMALL, full, on
from tests.support.models import TRAP_TOKEN
from tests.support.multimodal import picture
from tests.support.oracle import TOLERANCE, assert_greedy
from tests.support.overflows import overflowing
from tests.support.quantize import Scheme, write_quantized
from tests.support.server import Server

RESCALED = "vllm:guard_headroom_rescales_total"
SEEING = (*HALF, *SMALL, "--max-model-len=256", "--limit-mm-per-prompt.video=0")
OVERFLOWS = [
    ("gemma4", towers.pooled_features),
    ("gemma4", towers.tower_stream),
    ("llava", towers.tower_stream),
    ("gemma3", towers.tower_stream),
    ("qwen2_5_vl", towers.tower_product),
    ("qwen3_vl", towers.tower_stream),
]


def show(server, *seeds, logprobs=True):
    images = [{"type": "image_url", "image_url": {"url": picture(s)[1]}} for s in seeds]
    content = [*images, {"type": "text", "text": towers.QUESTION}]
    return server.post(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": content}],
        max_tokens=3,
        temperature=0,
        ignore_eos=True,
        logprobs=logprobs,
        return_token_ids=True,
    )


def assert_sees(server, seeing, *seeds):
    reply = show(server, *seeds)
    assert reply.ok, reply.text
    images = [picture(seed)[0] for seed in seeds]
    assert seeing.gap(reply.json(), *images) < TOLERANCE["float16"]
    # Or any features at all would do.
    others = [Image.new("RGB", image.size, "red") for image in images]
    assert seeing.gap(reply.json(), *others) > TOLERANCE["float16"]


def serve(seeing, *flags, **options):
    if seeing.model.config.model_type == "gemma3":
        options["card"] = "t4"  # the CPU has no attention both ways within an image
    return Server(seeing.path, *SEEING, *flags, **options)


@full
@pytest.mark.parametrize(("family", "edit"), OVERFLOWS)
def test_with_the_guards_off_an_image_gets_token_0(checkpoints, family, edit):
    seeing = towers.seeing(checkpoints, family, edit)
    if family == "gemma3":  # which vLLM alone refuses in float16
        pixels = seeing.processor.image_processor(picture(1)[0], return_tensors="pt")
        tower = seeing.model.model.vision_tower.half()
        assert tower(pixels["pixel_values"].half()).last_hidden_state.isnan().any()
        return
    with serve(seeing, "--guards=off") as server:
        (choice,) = show(server, 1, logprobs=False).json()["choices"]
    assert choice["token_ids"] == [0, 0, 0]


@pytest.mark.each_release
@pytest.mark.parametrize(
    ("family", "edit"),
    [OVERFLOWS[0], *(pytest.param(*case, marks=full) for case in OVERFLOWS[1:])],
)
def test_a_tower_that_overflows_is_cured(checkpoints, family, edit):
    seeing = towers.seeing(checkpoints, family, edit)
    with serve(seeing) as server:
        assert_sees(server, seeing, 1)
        assert_sees(server, seeing, 2, 3)
        assert "runs the encoder in float32" in server.log
        assert server.metric("vllm:guard_flagged_tokens_total") == 0


@full
@pytest.mark.parametrize(
    ("family", "flags", "card"),
    [
        ("qwen3_vl", ["-tp=2"], None),
        ("qwen3_vl", ["--model-impl=transformers"], None),
        ("gemma4", ["--max-num-batched-tokens=128"], "t4"),
        ("qwen3_vl", [], "h100"),
        ("qwen3_vl", [], "910b"),
    ],
    ids=str,
)
def test_and_elsewhere(checkpoints, family, flags, card):
    seeing = towers.seeing(checkpoints, family, towers.tower_stream)
    with serve(seeing, *flags, card=card) as server:
        assert_sees(server, seeing, 1)


@full
@pytest.mark.parametrize(
    ("flags", "card"),
    [([], None), (["--model-impl=transformers"], None), ([], "h100")],
    ids=str,
)
def test_features_that_join_between_the_blocks(checkpoints, flags, card):
    seeing = towers.seeing(checkpoints, "qwen3_vl", towers.language_stream)
    with serve(seeing, *flags, card=card) as server:
        assert_sees(server, seeing, 1)
        assert "stream" in factors_of(server)


@full
def test_a_healthy_tower_stays_in_float16(checkpoints):
    seeing = towers.seeing(checkpoints, "llava")
    with serve(seeing) as server:
        assert_sees(server, seeing, 1)
        assert server.metric(RESCALED) == 0


@full
def test_with_no_headroom_the_error_names_the_encoder(checkpoints):
    seeing = towers.seeing(checkpoints, "llava", towers.tower_stream)
    with serve(seeing, "--no-headroom") as server:
        reply = show(server, 1)
    assert reply.status_code == 500
    assert "in the encoder's features" in reply.text
    assert "remove --no-headroom" in reply.text


def huge_head(checkpoints):
    """tests/serving/test_reductions.py shows its token 0 with the guards off."""
    settings = {"tie_word_embeddings": False, "rope_theta": 1e12}
    return overflowing(checkpoints, "qwen2", huge_logits, **settings)


@on("t4", "ascend")
def test_a_head_that_always_overflows_is_cured_at_load(checkpoints, card):
    with Server(huge_head(checkpoints), *HALF, *SMALL, card=card) as server:
        choice = server.complete(PROMPT, 3, logprobs=0)
        assert_greedy(server.model, choice, "float16")
        assert "logits" in factors_of(server)


def rare_logit(model):
    """Only the trap token has anything in channel 0, which one token's row reads."""
    for name, weight in model.named_parameters():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            weight.data[:, 0] = 0
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.data[0] *= 2**-12
    model.model.embed_tokens.weight.data[TRAP_TOKEN, 0] = 20
    model.lm_head.weight.data[TRAP_TOKEN] *= 2**-12
    model.lm_head.weight.data[40, 0] = 30_000


@pytest.mark.parametrize(
    ("is_packed", "flags"),
    [
        (False, []),
        pytest.param(False, ["-tp=2"], marks=full),
        pytest.param(True, [], marks=full),
    ],
    ids=str,
)
def test_a_head_that_seldom_overflows_is_cured_while_serving(
    checkpoints, tmp_path, is_packed, flags
):
    model = reference = overflowing(checkpoints, "qwen3", rare_logit)
    if is_packed:
        model, reference = write_quantized(
            model, tmp_path, Scheme("gptq"), lm_head=True
        )
    with Server(model, *HALF, *flags) as server:
        assert "room to spare" in server.log
        for _ in range(2):
            choice = server.complete([5, TRAP_TOKEN], 2, logprobs=0)
            assert_greedy(reference, choice, "float16")
        assert choice.token_ids[0] == 40
        assert server.metric(RESCALED, cause="request") == 1
        check(server, reference=reference)
