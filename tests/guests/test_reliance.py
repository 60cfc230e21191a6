"""The list of what we rely on in vLLM: that it holds, is whole, and is acted on."""

import ast
import json
import re
from importlib.util import find_spec
from pathlib import Path

import openai
import pytest

from platform_plugins import reliance
from tests.support import cards, overflows
from tests.support.commands import run, vllm_with_a_name_changed
from tests.support.machines import full
from tests.support.oracle import assert_greedy
from tests.support.server import PROBE, REPOSITORY, Server
from tests.support.versions import IS_VLLM_0_35

pytestmark = pytest.mark.each_release

USERS = sorted({user for users, _, _ in reliance.entries() for user in users})
NODES = [
    node
    for path in REPOSITORY.glob("*_plugin*/**/*.py")
    if path.name not in ("launchers.py", "tape.py") and "kernels" not in path.parts
    for node in ast.walk(ast.parse(path.read_text()))
]
NOT_VLLMS = {
    *("_C", "_moe_C", "_is_avx512_bf16_supported", "_linear_pointwise"),
    *("_reorder_linear_weight", "_tied_weights_keys", "_encode_wide"),
    *("_asdict", "_exit", "_max_workers", "_option_string_actions", "disabled"),
    *("_buffers", "_parameters", "_make_wrapper_subclass", "_from_config"),
    *("advance", "plan", "_is_vnni_supported"),
}


@pytest.mark.parametrize("user", [user for user in USERS if user != "rocm"])
def test_it_holds(user):
    assert reliance.broken(user) is None


@full
@pytest.mark.parametrize("card", [None, "t4", "rx7900"])
@pytest.mark.serverless
def test_each_platform_finds_itself_fit(card):
    env = cards.ENVIRONMENT | {"SIMULATED_CARD": card} if card else {}
    code = "import tests.support.cards.machine;" if card else ""
    code += "from platform_plugins.engine.platforms.fitness import why_unfit;"
    result = run(
        "python", "-c", f"{code}print('why', why_unfit())", PYTHONPATH=REPOSITORY, **env
    )
    assert "why None" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("_preempt_requests()", "has no _preempt_requests"),
        ("_pause_states", "has no _pause_states"),
        ("_preempt_request(timestamp)", "no longer takes (timestamp)"),
        ("_preempt_request(request,now=)", "no longer takes (request,now=)"),
    ],
)
def test_a_missing_name_or_another_signature_is_noticed(name, fault):
    (found,) = reliance._faults("vllm.v1.core.sched.scheduler:Scheduler", [name])
    assert found.endswith(fault)


def test_it_has_every_patch_override_and_private_name():
    def of(*kinds):
        return [node for node in NODES if isinstance(node, kinds)]

    attributes, functions = of(ast.Attribute), (ast.FunctionDef, ast.AsyncFunctionDef)
    ours = {node.name for node in of(*functions, ast.ClassDef)}
    ours |= {node.id for node in of(ast.Name) if isinstance(node.ctx, ast.Store)}
    # Outside a class, `self` is the object of vLLM's that a patch is given.
    ours |= {
        n.attr
        for cls in of(ast.ClassDef)
        for n in ast.walk(cls)
        if isinstance(n, ast.Attribute)
        and isinstance(n.ctx, ast.Store)
        and ast.unparse(n.value) == "self"
    }
    private = {n.attr for n in attributes} | {n.name for n in of(ast.alias)}
    used = {name for name in private - ours if re.match("_[^_]", name)}
    for call in of(ast.Call):
        if re.match(r"(patch|replaced)\((?!self\.dispatcher,)", ast.unparse(call)):
            used.update(getattr(name, "value", None) for name in call.args[1:2])
    for cls in of(ast.ClassDef):
        if "Mixin" in map(ast.unparse, cls.bases):
            methods = (node for node in cls.body if isinstance(node, functions))
            used |= {m.name for m in methods if "super()" in ast.unparse(m)}
    listed = {
        re.match(r"\.?(\w+)", n)[1] for _, _, ns in reliance.entries() for n in ns
    }
    assert {
        "_preempt_request",
        "get_scheduler_cls",
        "add_lora",
        "_num_dirty_rows",
    } <= used
    assert used - listed - NOT_VLLMS <= {None}  # a name in a variable


KERNEL_PATTERNS = """
import json, tests.support.cards.machine
from vllm.platforms import current_platform as platform
chips = platform.hardware().chips
names = [*platform.stock_fp32_attention, *platform.stock_fp32_gemms]
names += [pattern for chip in chips for pattern in chip.narrow_kernels]
print(json.dumps([names, [pattern for chip in chips for pattern in chip.gemm_order]]))
"""


@full
@pytest.mark.serverless
@pytest.mark.parametrize("card", ["t4", "rx7900"])
def test_each_pattern_for_a_kernel_names_one(card):
    """A kernel that vLLM renames would lose what we know of its sums."""
    vllm = Path(find_spec("vllm").origin).parent
    files = [*vllm.glob("model_executor/**/*.py"), *vllm.glob("v1/attention/**/*.py")]
    source = "".join(path.read_text() for path in files)
    classes_and_members = re.findall(r"(?m)^class (\w+)|^    ([A-Z0-9_]+) = ", source)
    kernels = {name or member for name, member in classes_and_members}
    kernels |= {"unquantized", "PackedLinearMethod"}  # vLLM's word for none, and ours
    env = cards.ENVIRONMENT | {"SIMULATED_CARD": card, "PYTHONPATH": REPOSITORY}
    result = run("python", "-c", KERNEL_PATTERNS, **env)
    names, order = json.loads(result.stdout.splitlines()[-1])
    unmatched = {p for p in names if not any(re.match(p, k) for k in kernels)}
    unmatched |= {p for p in order if not any(re.search(p, k.lower()) for k in kernels)}
    of_the_other_release = {"TorchW8A16"} if IS_VLLM_0_35 else {"Exllama", "exllama"}
    assert unmatched <= of_the_other_release


@full
def test_a_renamed_private_name_turns_off_only_its_guards(checkpoints, tmp_path):
    vllm_with_a_name_changed(tmp_path, "v1/core/sched/scheduler.py", "_preempt_request")
    model = overflows.overflowing(checkpoints, "qwen3", overflows.stream)
    with Server(model, "--dtype=float16", *PROBE, site=tmp_path, fresh=True) as server:
        assert re.search(
            r"preflight on, headroom on, sentinel on, "
            r"recovery off \(.*Scheduler has no _preempt_request\), runaway on, "
            r"audit off \(.*Scheduler has no _preempt_request\)",
            server.log,
        )
        assert_greedy(model, server.complete([1, 2], logprobs=0), "float16")
        assert server.metric("vllm:guard_enabled") == 4
        assert server.metric("vllm:guard_enabled", guard="recovery") == 0
        assert server.metric("vllm:guard_enabled", guard="audit") == 0
        server.probe("corrupt_layer", name="model.layers.0.mlp.down_proj")
        with pytest.raises(openai.InternalServerError, match="NaN"):
            server.complete([3, 4])
