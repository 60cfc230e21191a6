"""Fetches vLLM's own tests, and runs some of them on a simulated H100."""

import json
import os
import shlex
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from importlib.metadata import entry_points, version
from pathlib import Path

from tests.support import cards
from tests.support.commands import run

_SITE = Path(__file__).with_name("site")


@dataclass(frozen=True)
class Suite:
    patterns: str
    """With spaces between. One may match in only one of the releases we support."""
    least_passed: int
    """If fewer pass, the tests have moved or the simulation is broken."""
    starts_servers: bool = False

    def paths(self, source):
        found = (source.glob(f"tests/{pattern}") for pattern in self.patterns.split())
        return sorted(set().union(*found))


SUITES = {
    "configuration": Suite(
        "test_config.py config engine/test_arg_utils.py "
        "transformers_utils/test_[cr]*.py",
        800,
    ),
    "loaders": Suite("model_executor/model_loader/test_*.py", 300),
    "quantization": Suite("quantization/test_*.py", 700),
    "scheduler": Suite("v1/core/test_*scheduler.py v1/core/test_pr*.py", 500),
    "structured output": Suite("v1/structured_output", 200),
    "sampling": Suite(
        "test_sampling_params.py test_request_input_bounds.py v1/sample", 200
    ),
    "OpenAI routes": Suite(
        "entrypoints/unit_tests/openai "
        # vLLM 0.35 keeps them among those that start servers.
        "entrypoints/openai/*/test_*_error.py entrypoints/openai/*/test_stream_*.py "
        "entrypoints/openai/*/test_serving_responses.py "
        "entrypoints/openai/test_tool_*.py",
        200,
    ),
    "OpenAI server": Suite(
        "entrypoints/**/openai/completion/test_completion.py",
        12,
        starts_servers=True,
    ),
}
# They run vLLM's Triton kernels at a card's sizes, which takes the interpreter minutes.
_TOO_SLOW = (
    "TestTritonTopkTopp",
    "test_batch_completions",
    "test_online_moe_stages_quantized_weights_for_humming",
    "test_online_requantized_moe_reload",
    "test_parallel_no_streaming",
    "test_parallel_streaming",
    "test_prompt_logprobs_completion",
    "test_refit_equals_fresh",
    "test_topk_impl_equivalence",
)
_START_ANOTHER_SERVER = ("test_truncated_echo", "completion_with_return_token_ids")


def fetch_tests(folder):
    """Without the package's own `vllm`, which would hide the installed one."""
    wanted = f"vllm=={version('vllm')}"
    run("unearth", "--no-binary", "--download", folder, wanted).check_returncode()
    (package,) = folder.glob("*.tar.gz")
    with tarfile.open(package) as files:
        parts = ("tests", "examples", "pyproject.toml")
        members = [m for m in files if m.name.partition("/")[2].startswith(parts)]
        files.extractall(folder, members, filter="data")
    return folder / package.name.removesuffix(".tar.gz")


def run_tests(source, suite, hub, folder, plugins, without=()):
    """For each test, its outcome and the end of any traceback."""
    (programs := folder / "bin").mkdir(parents=True)
    (folder / "without.json").write_text(json.dumps(list(without)))
    command = shlex.join([sys.executable, str(_SITE / "serve.py")])
    (programs / "vllm").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (programs / "vllm").chmod(0o755)
    env = os.environ | cards.ENVIRONMENT
    env |= {
        "SIMULATED_CARD": "h100",
        "PATH": f"{programs}{os.pathsep}{env['PATH']}",
        "PYTHONPATH": str(_SITE),
        "RESULTS": str(folder / "results.json"),
        "WITHOUT": str(folder / "without.json"),
        "HF_HUB_CACHE": str(hub),
        "HF_HUB_OFFLINE": "1",
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    if not plugins:
        names = entry_points(group="vllm.general_plugins").names - {"platform_plugins"}
        env["VLLM_PLUGINS"] = ",".join(names)
    options = ["-v", "--tb=native", "--timeout=60", "--continue-on-collection-errors"]
    options += ["-p", "on_a_simulated_card", "-p", "no:cacheprovider"]
    options += ["--basetemp", folder / "tmp", "--durations=25"]
    options += ["-k", f"not ({' or '.join(_TOO_SLOW + _START_ANOTHER_SERVER)})"]
    if suite.starts_servers:
        # A simulated server can take a minute to start, and vLLM's fixture has its own
        # deadline for that.
        options += ["-o", "timeout_func_only=true"]
    with open(folder / "log", "w") as log:
        subprocess.run(
            [Path(sys.executable).with_name("pytest"), *options, *suite.paths(source)],
            cwd=source,
            env=env,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    return json.loads((folder / "results.json").read_text())
