"""Qwen3.5 and Qwen3-VL with an mmproj, both written by llama.cpp's converter."""

import base64
import copy
import json
import logging
import shutil
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers as hf

from platform_plugins.options import CONFIG_KEY, OptionError
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf import vision_choice
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.folders import config_folder, tokenizer_folder
from platform_plugins.quantization.gguf.reference import locate
from tests.support.gguf_converter import convert, llama_cpp_source
from tests.support.gguf_models import FAMILIES
from tests.support.gguf_writer import rewrite_gguf
from tests.support.machines import SMALL, full
from tests.support.models import DISTILGPT2, tiny_model
from tests.support.multimodal import picture
from tests.support.oracle import TOLERANCE
from tests.support.rewriting import rewritten
from tests.support.server import Server, startup_error

pytestmark = full  # the converter is a download, and takes seconds for each file

DENSE, MOE = "qwen3_5", "qwen3_5_moe"
VL, VL_MOE = "qwen3_vl", "qwen3_vl_moe"
VL_ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [12, 10, 10]}
TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
# vLLM would otherwise try the encoder on 16 million pixels as it starts.
FEW_PIXELS = ("--mm-processor-kwargs", json.dumps({"max_pixels": 1 << 18}))
FLAGS = (*SMALL, *FEW_PIXELS)


@cache
def original(family):
    """Transformers' model and processor. The converter wants a tokenizer it knows."""
    vocabulary = GgufFile(llama_cpp_source() / "models/ggml-vocab-qwen35.gguf")
    with tempfile.TemporaryDirectory() as cached:
        folder = tokenizer_folder(vocabulary, Path(cached))
        tokenizer = hf.Qwen3_5Tokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(TOKENS.values()), special_tokens=True)
    template = (llama_cpp_source() / "models/templates/Qwen3.5-4B.jinja").read_text()
    tokenizer.chat_template = template
    is_vl = family in (VL, VL_MOE)
    plain = family.replace("_vl", "") if is_vl else f"{family}_text"
    settings = copy.deepcopy(FAMILIES[plain])
    settings |= {"head_dim": 64, "vocab_size": 152000, "eos_token_id": 151643}
    if is_vl:
        settings["rope_parameters"] = VL_ROPE | {"mrope_interleaved": True}
    text = tiny_model(plain, **settings)
    vision = {
        "depth": 2 + is_vl,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_heads": 2,
    }
    config = hf.AutoConfig.for_model(
        family,
        text_config=text.config.to_dict() | {"model_type": f"{family}_text"},
        vision_config=vision | {"out_hidden_size": 64, "num_position_embeddings": 25},
        tie_word_embeddings=text.config.tie_word_embeddings,
        **{key: tokenizer.convert_tokens_to_ids(t) for key, t in TOKENS.items()},
    )
    config.vision_config.deepstack_visual_indexes = [1, 2] if is_vl else []
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    for parameter in model.model.visual.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    # Not the released 0.5, so that only the file can have supplied them.
    shared = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
    shared |= {"patch_size": 16}
    processor = hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(
            size={"shortest_edge": 65536, "longest_edge": 16777216}, **shared
        ),
        tokenizer,
        hf.Qwen3VLVideoProcessor(
            size={"shortest_edge": 4096, "longest_edge": 25165824}, **shared
        ),
        chat_template=template,
    )
    return model, processor


def as_published(tensors):
    """Qwen3-VL's experts are stored transposed, and the converter expects that."""
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = tensors[name].transpose(1, 2).contiguous()


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")

    @cache
    def write(family, precision="f32", mmproj=False):
        source = root / f"Tiny-{family}"
        if not source.exists():
            for part in original(family):
                part.save_pretrained(source)
            if family == VL_MOE:
                source = rewritten(source.rename(root / "saved"), source, as_published)
        name = f"{'mmproj-' * mmproj}{family}-{precision.upper()}.gguf"
        only = ["--mmproj"] if mmproj else ["--no-mtp"] if "_vl" not in family else []
        return convert(source, root / name, "--outtype", precision, *only)

    return write


@pytest.fixture
def model(written, tmp_path):
    """The dense model, alone in its folder."""
    return link(written(DENSE), tmp_path / "model-F32.gguf")


@pytest.fixture
def mmproj(written):
    """Writes the dense model's mmproj, with fields or tensors changed or removed."""
    source = written(DENSE, mmproj=True)
    return lambda path, changes=None: rewrite_gguf(source, path, changes or {})


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(vision_choice, "logger", logging.getLogger(__name__))
    caplog.set_level(logging.INFO)
    return caplog


def link(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(source)
    return path


def choose(model, named=None, **flags):
    """The name of the mmproj that would serve."""
    from vllm.engine.arg_utils import EngineArgs

    args = SimpleNamespace(**{n: getattr(EngineArgs, n, None) for n in dir(EngineArgs)})
    options = {CONFIG_KEY: {"mmproj": named and str(named)}}
    vars(args).update({"hf_overrides": {}, "additional_config": options} | flags)
    file = GgufFile(locate(str(model), download_dir=args.download_dir))
    chosen = vision_choice.choose_mmproj(args, str(model), file)
    return chosen and chosen.path.name


def ask(server, *parts, tokens=4):
    content = [*parts, {"type": "text", "text": "What is this?"}]
    reply = server.post(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": content}],
        max_tokens=tokens,
        temperature=0,
        logprobs=True,
        return_token_ids=True,
    )
    assert reply.ok, reply.text
    return reply.json()


def image_part(seed):
    return {"type": "image_url", "image_url": {"url": picture(seed)[1]}}


@torch.inference_mode()
def gap(family, reply, model=None, **media):
    """From the served tokens' logprobs to Transformers' for them, and for its own."""
    source, processor = original(family)
    kinds = [kind[:-1] for kind in ("images", "videos") for _ in media.get(kind, ())]
    content = [*({"type": k} for k in kinds), {"type": "text", "text": "What is this?"}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=[prompt], return_tensors="pt", **media)
    assert inputs["input_ids"][0].tolist() == reply["prompt_token_ids"]
    (choice,) = reply["choices"]
    answer = torch.tensor(choice["token_ids"])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], answer[None, :-1]], 1)
    types = inputs["mm_token_type_ids"]
    inputs["mm_token_type_ids"] = torch.nn.functional.pad(types, (0, len(answer) - 1))
    del inputs["attention_mask"]
    logits = (model or source)(**inputs, logits_to_keep=len(answer)).logits[0]
    logprobs = logits.log_softmax(-1)
    served = torch.tensor([token["logprob"] for token in choice["logprobs"]["content"]])
    chosen = logprobs.gather(1, answer[:, None])[:, 0]
    return max((served - chosen).abs().max(), (logprobs.amax(-1) - chosen).max())


def video(folder):
    """A request's part, and the same clip as Transformers' processor takes it."""
    import cv2

    path = str(folder / "clip.avi")
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"MJPG"), 2, (64, 96))
    for seed in range(4):
        writer.write(np.array(picture(seed)[0].resize((64, 96))))
    writer.release()
    reader = cv2.VideoCapture(path)
    frames = np.stack([reader.read()[1][..., ::-1] for _ in range(4)])
    data = base64.b64encode((folder / "clip.avi").read_bytes()).decode()
    part = {"type": "video_url", "video_url": {"url": f"data:video/avi;base64,{data}"}}
    metadata = {"fps": 2, "total_num_frames": 4, "duration": 2}
    return part, {"videos": [frames], "video_metadata": [metadata]}


def rounded_to_q8(family):
    """The original, with the matrices that the converter's Q8_0 files round."""
    model, kind = copy.deepcopy(original(family)[0]), gguf.GGMLQuantizationType.Q8_0
    kept = ("pos_embed", "patch_embed", "conv1d", "mlp.gate.", "shared_expert_gate")
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and not any(part in name for part in kept):
            blocks = gguf.quantize(parameter.detach().numpy(), kind)
            parameter.data = torch.tensor(gguf.dequantize(blocks, kind))
    return model


def test_a_found_mmproj_answers_as_transformers_does(model, mmproj, env, tmp_path):
    mmproj(tmp_path / "mmproj-F32.gguf")
    mmproj(tmp_path / "mmproj-BF16.gguf", {"general.name": "Another"})
    clip, frames = video(tmp_path)
    with Server(model, *FLAGS, "--dtype", "float32", env=env) as server:
        assert "Every layer agrees" in server.log
        assert [entry.id for entry in server.client.models.list()] == [str(model)]
        assert "mmproj-BF16.gguf is left out" in server.log
        one, two = ask(server, image_part(1)), ask(server, image_part(2), image_part(3))
        moving, plain = ask(server, clip), ask(server)
    images = [picture(seed)[0] for seed in range(4)]
    assert gap(DENSE, one, images=images[1:2]) < TOLERANCE["float32"]
    assert gap(DENSE, two, images=images[2:]) < TOLERANCE["float32"]
    assert gap(DENSE, moving, **frames) < TOLERANCE["float32"]
    assert gap(DENSE, plain) < TOLERANCE["float32"]
    assert gap(DENSE, one, images=images[:1]) > TOLERANCE["float16"]


@pytest.mark.parametrize(
    ("family", "card", "dtype"),
    [
        (MOE, None, "float32"),
        (VL, None, "float32"),
        (VL_MOE, None, "float32"),
        (DENSE, "t4", "float16"),
    ],
)
def test_quantized_files_with_a_named_mmproj(
    written, env, t4_env, tmp_path, family, card, dtype
):
    path = tmp_path / "model.gguf"
    link(written(family, "q8_0"), path)
    flags = ("--mmproj", written(family, "q8_0", mmproj=True), "--dtype", dtype)
    if card:  # The interpreter takes minutes over large warm-ups.
        flags += ("--max-num-seqs=1", "--max-num-batched-tokens=32")
        env = t4_env
    with Server(path, *FLAGS, *flags, env=env, card=card) as server:
        reply = ask(server, image_part(1), tokens=2)
    rounded = rounded_to_q8(family)
    assert gap(family, reply, rounded, images=[picture(1)[0]]) < TOLERANCE[dtype]


@pytest.mark.parametrize("family", [VL, VL_MOE])
@pytest.mark.parametrize("has_mmproj", [False, True])
def test_qwen3_vl(written, env, tmp_path, family, has_mmproj):
    path = link(written(family), tmp_path / "model.gguf")
    if has_mmproj:
        link(written(family, mmproj=True), tmp_path / "mmproj.gguf")
    with Server(path, *FLAGS, "--dtype", "float32", env=env) as server:
        assert "Every layer agrees" in server.log
        assert "does not read for this architecture" not in server.log
        assert gap(family, ask(server)) < TOLERANCE["float32"]
        if has_mmproj:
            reply = ask(server, image_part(1))
            assert gap(family, reply, images=[picture(1)[0]]) < TOLERANCE["float32"]


def test_text_is_served_beside_an_mmproj_that_does_not_fit(
    model, mmproj, env, tmp_path
):
    mmproj(tmp_path / "mmproj-F16.gguf", {"mm.0.bias": None})
    with Server(model, *SMALL, "--dtype", "float32", env=env) as server:
        assert "it lacks mm.0.bias" in server.log
        assert gap(DENSE, ask(server)) < TOLERANCE["float32"]
        messages = [{"role": "user", "content": [image_part(1)]}]
        refusal = server.post("/v1/chat/completions", messages=messages)
    assert refusal.status_code == 400
    assert "not a multimodal model" in refusal.text


def test_refusals_at_start_up(written, checkpoints, env):
    path = written(DENSE, mmproj=True)
    assert f"Cannot load {path}: it is an mmproj" in startup_error(path, env=env)
    log = startup_error(checkpoints.tiny("llama"), "--mmproj", path, env=env)
    assert "--mmproj needs a Qwen3.5 or Qwen3-VL GGUF file" in log


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "llama", "is 'llama'; it must be clip"),
        ("clip.projector_type", "gemma3", "is 'gemma3'; it must be qwen3vl_merger"),
        ("clip.vision.projection_dim", 128, "is 128; it must be 64"),
        (
            "clip.vision.is_deepstack_layers",
            [True, False],
            "it must be true for 0 layers",
        ),
        ("clip.use_gelu", False, "is False; it must be true"),
        ("clip.vision.attention.head_count", 3, "is 3; it must be a divisor"),
        ("clip.vision.image_size", 81, "is 81; it must be a multiple of 16"),
        ("clip.vision.image_mean", None, "is missing; it must be an array of 3"),
        ("clip.vision.image_std", [0.5, 0.0, 0.5], "it must be three numbers above 0"),
        ("v.patch_embd.weight.1", None, "which a vision encoder of 2 layers needs"),
        ("v.pre_ln.weight", torch.ones(64), "would leave unused"),
        ("v.blk.1.ln2.bias", torch.ones(32), "has shape [32], but"),
    ],
)
def test_an_mmproj_that_does_not_fit(model, mmproj, log, key, value, message):
    path = mmproj(model.with_name("mmproj.gguf"), {key: value})
    with pytest.raises(CheckpointError) as refusal:
        choose(model, path)
    assert all(part in str(refusal.value) for part in (str(path), key, message))
    assert choose(model) is None
    assert f"mmproj.gguf is left out. {refusal.value}" in log.text


@pytest.mark.parametrize("name", ["Tiny Qwen3_6", None])
def test_another_model_s_is_used_only_if_named(model, mmproj, log, name):
    path = mmproj(model.with_name("mmproj.gguf"), {"general.name": name})
    assert choose(model) is None
    assert "it must be the model's, 'Tiny Qwen3_5'" in log.text
    assert choose(model, path) == path.name
    assert f"was made for {name!r}" in log.text


def test_two_encoders_under_one_name_are_both_left_out(model, mmproj, log):
    mmproj(model.with_name("mmproj-a.gguf"))
    mmproj(model.with_name("mmproj-b.gguf"), {"mm.2.bias": torch.ones(64)})
    assert choose(model) is None
    assert "the model's name, but different weights" in log.text


def test_the_best_sound_precision_is_chosen(written, model, mmproj, log, tmp_path):
    link(written(DENSE, "q8_0", mmproj=True), tmp_path / "a.mmproj-Q8_0.gguf")
    assert choose(model) == "a.mmproj-Q8_0.gguf"
    whole = mmproj(tmp_path / "mmproj-F32.gguf", {"general.name": "tiny-qwen3_5"})
    nan = {"mm.0.bias": torch.full([256], torch.nan)}
    mmproj(tmp_path / "mmproj-BF16.gguf", nan)
    (tmp_path / "mmproj-F16.gguf").write_bytes(whole.read_bytes()[:5000])
    (tmp_path / "mmproj-folder.gguf").mkdir()
    assert choose(model) == choose(f"{tmp_path}:F32") == whole.name
    assert "mm.0.bias holds nan" in log.text
    assert "truncated" in log.text
    assert choose(model, f"{tmp_path}:Q8_0") == "a.mmproj-Q8_0.gguf"
    assert choose(model, f"{tmp_path}:mmproj-F32.gguf") == whole.name
    with pytest.raises(FileNotFoundError, match="There is no file"):
        choose(model, tmp_path / "absent.gguf")
    with pytest.raises(OptionError, match="is not a GGUF file"):
        choose(model, tmp_path)


def test_options_that_leave_it_out(model, mmproj, log):
    path = mmproj(model.with_name("mmproj.gguf"))
    assert choose(model, path, language_model_only=True) is None
    assert choose(model, tokenizer=DISTILGPT2) is None
    assert choose(model, enable_lora=True) is None
    assert choose(model, path, enable_lora=True) == path.name
    overrides = {"max_position_embeddings": 512}
    assert choose(model, hf_overrides=overrides) is None
    assert choose(model, hf_overrides={"text_config": overrides}) == path.name
    with pytest.raises(OptionError, match='outside "text_config"'):
        choose(model, path, hf_overrides=overrides)
    assert "With --enable-lora, no mmproj is looked for" in log.text


def test_a_model_that_takes_no_mmproj(files, mmproj, tmp_path):
    path = mmproj(tmp_path / "mmproj.gguf")
    for family, message in {
        "qwen3": "is 'qwen3'; it must be one of qwen35, qwen35moe",
        "qwen3_5_text": "has no special token <.image_pad.>",
    }.items():
        model = link(files.floats(family), tmp_path / f"{family}.gguf")
        assert choose(model) is None
        with pytest.raises(CheckpointError, match=message):
            choose(model, path)


def test_pixel_budgets_in_the_file_are_used(model, mmproj, tmp_path):
    budgets = {
        "clip.vision.image_min_pixels": 1024,
        "clip.vision.image_max_pixels": 8192,
    }
    encoder = GgufFile(mmproj(tmp_path / "mmproj.gguf", budgets))
    folder = config_folder(GgufFile(model), tmp_path / "cache", encoder)
    size = hf.AutoImageProcessor.from_pretrained(folder).size
    assert (size["shortest_edge"], size["longest_edge"]) == (1024, 8192)


def test_a_hub_repository(written, mmproj, log, tmp_path, monkeypatch):
    import huggingface_hub as hub

    remote = tmp_path / "remote"
    remote.mkdir()
    mmproj(remote / "mmproj-BF16.gguf", {"general.name": "Another"})
    mmproj(remote / "mmproj-F16.gguf")
    mmproj(remote / "mmproj-F32.gguf")
    snapshot = tmp_path / "models--owner--name/snapshots" / ("0" * 40)
    link(written(DENSE), snapshot / "F32/model-F32.gguf")
    downloads = []

    def download(repository, name, revision, **_):
        assert (repository, revision) == ("owner/name", snapshot.name)
        downloads.append(name)
        return shutil.copy(remote / name, snapshot)

    def unreachable(*_, **__):
        raise RuntimeError("no route")

    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: str(snapshot))
    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "list_repo_files", unreachable)
    assert choose("owner/name:F32") is None
    assert "owner/name cannot be read: no route" in log.text

    names = ["F32/model-F32.gguf", *(path.name for path in remote.iterdir())]
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: names)
    assert choose("owner/name:F32") == "mmproj-F16.gguf"
    assert downloads == ["mmproj-BF16.gguf", "mmproj-F16.gguf"]

    monkeypatch.setattr(hub, "list_repo_files", unreachable)
    assert choose("owner/name:F32") == "mmproj-F16.gguf"
