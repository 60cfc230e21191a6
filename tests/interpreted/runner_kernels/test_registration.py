import inspect
import os
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest

from platform_plugins.engine.runner_kernels.launchers import LAUNCHERS
from platform_plugins.engine.runner_kernels.methods import METHODS

# A kernel is not a plain function, and its arguments are passed by position.
REPLACED = {
    **{
        name: (resolve_name(name), ours)
        for name, ours in LAUNCHERS.items()
        if inspect.isfunction(resolve_name(name))
    },
    **{
        f"{owner.__name__}.{name}": (getattr(owner, name), ours)
        for (owner, name), ours in METHODS.items()
    },
}


@pytest.mark.parametrize("name", REPLACED)
def test_replacements_take_vllms_arguments(name):
    theirs, ours = (inspect.signature(f).parameters for f in REPLACED[name])
    positional = [p.name for p in ours.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == list(theirs)[: len(positional)]
    takes_the_rest = any(p.kind is p.VAR_KEYWORD for p in ours.values())
    assert takes_the_rest or len(positional) == len(theirs)


@pytest.mark.full
def test_sampling_without_triton():
    # vLLM looks for Triton once, on import, so this needs a process of its own.
    env = dict(os.environ, VLLM_TARGET_DEVICE="cpu")
    script = Path(__file__).with_name("without_triton.py")
    hide_triton = "import sys; sys.modules['triton'] = None"
    run = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    subprocess.run(
        [sys.executable, "-c", f"{hide_triton}; {run}"],
        env=env,
        cwd=script.parents[3],
        check=True,
    )
