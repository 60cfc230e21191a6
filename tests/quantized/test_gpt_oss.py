"""gpt-oss in float16, against Transformers on its own dequantization."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.quantized.test_serving import PROMPTS, check
from tests.support.machines import SMALL, full
from tests.support.models import byte_tokenizer, tiny_model
from tests.support.rewriting import rewritten, without
from tests.support.server import startup_error

FLOAT16 = "--dtype=float16"
SETTINGS = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}


def write(checkpoints, folder, down_exponent=0):
    """Random codes, so large that the activation's clamps matter."""

    def build():
        model = tiny_model(
            "gpt_oss", num_local_experts=4, num_experts_per_tok=2, sliding_window=16
        )
        for name, parameter in model.named_parameters():
            if name.endswith(("sinks", "proj_bias")):
                parameter.data.normal_()
        return model, byte_tokenizer()

    source = checkpoints.save("gpt-oss", build)
    random = torch.Generator().manual_seed(0)
    packed, unpacked = {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        if name.endswith(("gate_up_proj", "down_proj")):
            shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
            blocks = torch.randint(256, (*shape, 16), generator=random).byte()
            lowest = 118 + down_exponent if "down" in name else 123
            scales = torch.randint(lowest, lowest + 2, shape, generator=random).byte()
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            unpacked[name] = convert_moe_packed_tensors(blocks, scales).contiguous()

    def pack(tensors):
        for name in unpacked:
            del tensors[name]
        tensors.update(packed)

    return (
        rewritten(source, folder / "packed", pack, quantization_config=SETTINGS),
        rewritten(source, folder / "plain", lambda tensors: tensors.update(unpacked)),
    )


@pytest.mark.parametrize(
    "flags",
    [(), *(pytest.param(f, marks=full) for f in [("-tp", 2), ("-tp", 2, "-ep")])],
    ids=str,
)
def test_in_mxfp4(checkpoints, tmp_path, flags):
    assert "Every layer agrees" in check(*write(checkpoints, tmp_path), FLOAT16, *flags)


@full
def test_unquantized(checkpoints, tmp_path):
    _, plain = write(checkpoints, tmp_path)
    check(plain, plain, FLOAT16)


@full
@pytest.mark.parametrize("card", [None, "t4", "rx7900"])
def test_experts_that_overflow(checkpoints, tmp_path, card):
    folders = write(checkpoints, tmp_path, down_exponent=17)
    options = {"prompts": PROMPTS[1:2], "tokens": 2, "card": card}
    assert "Headroom rescales" in check(*folders, FLOAT16, *SMALL, **options)


@full
def test_a_missing_bias_is_refused(checkpoints, tmp_path):
    model, _ = write(checkpoints, tmp_path)
    model = rewritten(model, tmp_path / "m", without("1.mlp.experts.down_proj_bias"))
    assert "lacks w2_bias" in startup_error(model, FLOAT16)
