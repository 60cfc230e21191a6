"""Has a server compare its layers with the reference, as the doctor does."""

import json
import re
import uuid

from platform_plugins.checks.layers import DECODED, LayerReport
from platform_plugins.checks.prompts import PROSE

WRONG_LAYERS = ("--worker-extension-cls", "tests.support.wrong_layers.WrongLayers")


def compare_layers(server, text=PROSE, pools=False):
    tokens = json.loads(server.call_workers("record_layers", text)[0])
    if pools:
        server.post("/pooling", input=tokens).raise_for_status()
    else:
        server.complete(tokens, DECODED, ignore_eos=True, cache_salt=uuid.uuid4().hex)
    report = LayerReport.from_json(
        server.call_workers("compare_layers", timeout=600)[0]
    )
    print(*report.layers, sep="\n")
    return report


def blames_a_layer(log):
    """Or fails to compare them. Start-up does that for most random weights."""
    return re.search("The first to differ.*|The reference failed", log)


def assert_all_agree(report, num_layers=2):
    assert report.first_wrong is None
    assert report.limitation is None
    expected = ["embedding", *map(str, range(num_layers)), "head"]
    assert [found.layer for found in report.layers] == expected
