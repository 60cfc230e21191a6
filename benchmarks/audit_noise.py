"""Audits 1,000 healthy requests, and prints how near each model comes to an alarm."""

import random
import re
import tempfile
from pathlib import Path

from platform_plugins.checks.prompts import PROSE
from tests.support.models import SMOLLM2, Checkpoints
from tests.support.quantize import Scheme, plain_smollm2, write_quantized
from tests.support.server import Server

FLAGS = ("--audit-share=1", "--kv-cache-memory-bytes=256M", "--max-model-len=1024")
AUDITS = {
    ("smollm2", "float32"): 50,
    ("smollm2", "float16"): 100,
    ("smollm2", "bfloat16"): 150,
    ("int4", "float16"): 100,
    ("qwen3_moe", "bfloat16"): 300,
    ("qwen3_5_text", "bfloat16"): 300,
}


def audit(folder, name, dtype, count):
    """The gap of each audit, and the number of alarms."""
    if name == "int4":
        scheme = Scheme("awq", group_size=64)
        model, _ = write_quantized(plain_smollm2(folder), folder, scheme)
    else:
        model = SMOLLM2 if name == "smollm2" else Checkpoints(folder).tiny(name)
    chance, words = random.Random(0), PROSE.split()
    debug = {"VLLM_LOGGING_LEVEL": "DEBUG"}
    with Server(model, *FLAGS, f"--dtype={dtype}", env=debug, show_log=False) as server:
        while server.metric("vllm:guard_audited_requests_total") < count:
            start = chance.randrange(len(words))
            text = words[start:] + chance.choices(words, k=chance.randrange(60))
            sampling = {"temperature": chance.choice([0, 1]), "seed": start}
            server.complete(" ".join(text), 16, ignore_eos=True, **sampling)
        gaps = list(map(float, re.findall(r"Audited: gap ([\d.]+),", server.log)))
        return gaps, int(server.metric("vllm:guard_audit_disagreements_total"))


def main():
    for (name, dtype), count in AUDITS.items():
        with tempfile.TemporaryDirectory() as folder:
            gaps, alarms = audit(Path(folder), name, dtype, count)
        print(f"{name}, {dtype}: at most {max(gaps)} in {len(gaps)}; {alarms} alarms")


if __name__ == "__main__":
    main()
