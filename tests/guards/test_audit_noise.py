"""The audit raises no false alarm. `-s` prints how near each model comes to one."""

import random
import re

import pytest

from platform_plugins.checks.prompts import PROSE
from tests.guards.test_audit import AUDITED, DISAGREED
from tests.support.models import SMOLLM2
from tests.support.quantize import Scheme, plain_smollm2, write_quantized
from tests.support.server import Server

FLAGS = ("--audit-share=1", "--kv-cache-memory-bytes=256M", "--max-model-len=1024")


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "dtype", "audits"),
    [
        ("smollm2", "float32", 50),
        ("smollm2", "float16", 100),
        ("smollm2", "bfloat16", 150),
        ("int4", "float16", 100),
        ("qwen3_moe", "bfloat16", 300),
        ("qwen3_5_text", "bfloat16", 300),
    ],
)
def test_a_healthy_model(checkpoints, tmp_path, name, dtype, audits):
    if name == "int4":
        scheme = Scheme("awq", group_size=64)
        model, _ = write_quantized(plain_smollm2(tmp_path), tmp_path, scheme)
    else:
        model = SMOLLM2 if name == "smollm2" else checkpoints.tiny(name)
    chance, words = random.Random(0), PROSE.split()
    debug = {"VLLM_LOGGING_LEVEL": "DEBUG"}
    with Server(model, *FLAGS, f"--dtype={dtype}", env=debug, show_log=False) as server:
        while server.metric(AUDITED) < audits:
            start = chance.randrange(len(words))
            text = words[start:] + chance.choices(words, k=chance.randrange(60))
            sampling = {"temperature": chance.choice([0, 1]), "seed": start}
            server.complete(" ".join(text), 16, ignore_eos=True, **sampling)
        assert server.metric(DISAGREED) == 0
        gaps = list(map(float, re.findall(r"Audited: gap ([\d.]+),", server.log)))
        (start_up,) = re.findall("The audit passes.*", server.log)
    assert len(gaps) >= audits
    print(f"\n{name}, {dtype}: at most {max(gaps)} in {len(gaps)} audits. {start_up}")
