"""docs/models.md, which is also the record of the outcomes that the tests expect."""

import re
from collections import Counter, defaultdict
from importlib.metadata import version

from tests.support.oracle import TOLERANCE
from tests.support.server import REPOSITORY
from tests.sweep.outcomes import KINDS, TOLERANCES

PAGE = REPOSITORY / "docs/models.md"
_TEXT = """\
# Models

What the [CPU platform](cpu.md) does with each of the {total} text architectures that
both vLLM {vllm} and Transformers {transformers} define.

| Outcome | Plain | GPTQ |
|---|---|---|
{counts}

Each is a tiny random model that `vllm serve` runs in float32, with plain weights and
with 4-bit GPTQ projections (experts that are stored as one tensor stay plain). It is
right if the logprob of every prompt token and every greedy token is within {tolerance}
of Transformers'. `make test-full` checks this page, and
`python -m tests.sweep [ARCHITECTURE ...]` writes it.

## Architectures

The names are those in `config.json`, without `ForCausalLM`. A refusal or a failure
stops start-up.

| Plain | GPTQ | Architectures |
|---|---|---|
{rows}

## Where vLLM differs from Transformers

- Cohere2 and Cohere2Moe see one token more than `sliding_window`, which vLLM gives as
  Cohere's convention in training. They are compared with a window that much wider.
- Apertus has its activation's two constants computed in bfloat16, so it is held to
  {apertus}.
"""


def is_of_this_vllm():
    return f"vLLM {version('vllm')} " in PAGE.read_text()


def short(architecture):
    return architecture.removesuffix("ForCausalLM")


def read():
    """The two outcomes of each architecture, by its short name."""
    rows = re.findall(r"^\| (.*) \| (.*) \| (`.*`) \|$", PAGE.read_text(), re.M)
    return {
        name: (plain, plain if gptq == "The same" else gptq)
        for plain, gptq, names in rows
        for name in re.findall("`(.*?)`", names)
    }


def counts(results):
    """The rows of a table, with how many had each kind of outcome."""
    plain, gptq = (Counter(map(_kind, c)) for c in zip(*results.values(), strict=True))
    return "\n".join(f"| {kind} | {plain[kind]} | {gptq[kind]} |" for kind in KINDS)


def write(results):
    groups = defaultdict(list)
    for name in sorted(results, key=str.lower):
        groups[results[name]].append(f"`{name}`")
    rows = [
        f"| {plain} | {'The same' if gptq == plain and ':' in plain else gptq} "
        f"| {', '.join(groups[plain, gptq])} |"
        for plain, gptq in sorted(groups, key=_order)
    ]
    PAGE.write_text(
        _TEXT.format(
            total=len(results),
            vllm=version("vllm"),
            transformers=version("transformers"),
            counts=counts(results),
            tolerance=TOLERANCE["float32"],
            apertus=TOLERANCES["ApertusForCausalLM"],
            rows="\n".join(rows),
        )
    )


def _kind(outcome):
    return outcome.partition(":")[0]


def _order(outcomes):
    return [(KINDS.index(_kind(outcome)), outcome) for outcome in outcomes]
