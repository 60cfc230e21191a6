"""Each format's tensors, from the format's own packer, decode to the same weights."""

import json

import pytest
import torch

from platform_plugins.kernels.quantized.dequantize import dequantize
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.formats.awq import AwqFormat
from platform_plugins.quantization.formats.compressed import CompressedFormat
from platform_plugins.quantization.formats.gptq import GptqFormat
from platform_plugins.quantization.formats.settings import normalize, parse_settings
from platform_plugins.quantization.layers.collector import split_input
from tests.support.quantize import Scheme

pytestmark = pytest.mark.serverless

SHAPE = (96, 256)
SCHEMES = [
    *(Scheme("awq", group_size=size) for size in (32, 128, -1)),
    *(
        Scheme(method, bits, size, symmetric, act_order, v2)
        for method, v2 in (
            ("gptq", False),
            ("gptq", True),
            ("compressed-tensors", False),
        )
        for bits in (4, 8)
        for symmetric in (False, True)
        for size, act_order in ((32, False), (128, True), (-1, False))
    ),
]


def format_of(scheme):
    settings = (scheme.bits, scheme.group_size, scheme.symmetric, scheme.act_order)
    if scheme.method == "gptq":
        return GptqFormat(*settings, zeros_are_one_low=not scheme.v2)
    return (AwqFormat if scheme.method == "awq" else CompressedFormat)(*settings)


def sample(scheme, shape=SHAPE):
    torch.manual_seed(0)
    return scheme.quantize(torch.randn(shape))


def in_input_order(weight):
    values = dequantize(weight.to("cpu"))
    return (
        values
        if weight.input_order is None
        else values[:, weight.input_order.argsort()]
    )


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_decodes_exactly(scheme):
    tensors, expected = sample(scheme)
    weight = format_of(scheme).decode(tensors, *SHAPE)
    assert torch.equal(in_input_order(weight), expected)
    assert weight.nbytes <= 1.05 * sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("act_order", [False, True])
def test_a_short_last_group(act_order):
    scheme, shape = Scheme("gptq", group_size=128, act_order=act_order), (32, 576)
    tensors, expected = sample(scheme, shape)
    assert torch.equal(
        in_input_order(format_of(scheme).decode(tensors, *shape)), expected
    )


def test_a_v1_zero_point_of_0():
    tensors, _ = sample(Scheme("gptq", v2=True))
    tensors["qzeros"] &= ~0xF0
    expected = GptqFormat(4, 32, zeros_are_one_low=False).decode(tensors, *SHAPE).zeros
    tensors["qzeros"] -= 0x11111111  # how GPTQModel saves v1
    assert torch.equal(GptqFormat(4, 32).decode(tensors, *SHAPE).zeros, expected)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("g_idx", lambda t: t.index_fill(0, torch.tensor(3), 8), "value 8.*0 to 7"),
        ("g_idx", lambda t: t - 1, "value -1"),
        ("g_idx", lambda t: t.clamp(min=1), r"groups of \[0, 32, 64\] columns"),
        (
            "scales",
            lambda t: t[:4],
            r"scales has shape \[4, 96\].*group_size=32.*\[8, 96\]",
        ),
        ("qweight", lambda t: t.float(), "qweight is torch.float32"),
    ],
)
def test_damage_is_named(name, damage, message):
    scheme = Scheme("gptq", act_order=True)
    tensors, _ = sample(scheme)
    with pytest.raises(CheckpointError, match=message):
        format_of(scheme).decode(tensors | {name: damage(tensors[name])}, *SHAPE)


def test_act_order_that_the_config_denies_is_refused():
    tensors, _ = sample(Scheme("gptq", act_order=True))
    with pytest.raises(CheckpointError, match="set desc_act to true"):
        GptqFormat(4, 32).check_extra("g_idx", tensors["g_idx"])


def test_a_group_that_tensor_parallel_would_split_is_refused():
    weight = AwqFormat(4, 128).decode(sample(Scheme("awq", group_size=128))[0], *SHAPE)
    with pytest.raises(
        CheckpointError, match=r"group of 128. Sizes that work.*: 1, 2$"
    ):
        split_input(weight, rank=0, world_size=4)


@pytest.mark.parametrize(
    "data",
    [
        b'{"w_bit": 4, "q_group_size": 128, "version": "GEMM", "zero_point": true}',
        b'\xef\xbb\xbf{"quant_method": "AWQ",\r\n"bits": "4", "group_size": 128.0}\r\n',
        '{"quant_method": "awq", "bits": 4, "group_size": 128, "version": null}'.encode(
            "utf-16"
        ),
    ],
)
def test_other_spellings_read_like_the_clean_one(data):
    clean = Scheme("awq", group_size=128).config()
    assert normalize(parse_settings(data, "it"), "it") == clean


def test_a_field_that_we_do_not_read_can_hold_anything():
    data = b'{"quant_method": "", "bits": 4, "group_size": 32, "damp_percent": NaN}'
    assert normalize(parse_settings(data, "it"), "it")["quant_method"] == "gptq"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 3}, "bits is 3 in it. For GPTQ, 4 or 8 would work"),
        ({"checkpoint_format": "marlin"}, "'marlin'.*'gptq' or 'gptq_v2'"),
        ({"group_size": 0}, "group_size is 0"),
        ({"group_size": "many"}, "not a whole number"),
        ({"w_bit": 8}, "bits as 4 and as 8"),
        ({"dynamic": {"+:.*": {"bits": 2}}}, "bits is 2 in the dynamic rule"),
        ({"dynamic": {"+:(": {}}}, "not a regular expression"),
        ({"quant_method": "awq", "version": "GEMV"}, "'gemv'.*'gemm' would work"),
    ],
)
def test_bad_settings_are_named(change, message):
    data = json.dumps(Scheme("gptq").config() | change).encode()
    with pytest.raises(CheckpointError, match=message):
        normalize(parse_settings(data, "it"), "it")
