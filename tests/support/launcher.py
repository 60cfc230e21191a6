"""Runs vLLM's own `main` in a fork of a process that has already imported it.

Importing is two thirds of a small server's start-up, and the suite starts dozens.
"""

import multiprocessing
import os
import sys
import tempfile
from collections import defaultdict
from functools import cache, partial
from multiprocessing import forkserver
from unittest import mock

from tests.support.npu import guest
from tests.support.quick_start import (
    HEAVY_IMPORTS,
    HEAVY_IMPORTS_ON_A_CARD,
    share_compiled_cpp,
    start_quickly,
)

# Importing vLLM settles its platform, so each machine has a parent of its own.
_parents = defaultdict(forkserver.ForkServer)


class ForkedVllm:
    """The part of `subprocess.Popen` that `Server` uses.

    `machine` is the environment in which vLLM is imported.
    """

    def __init__(self, arguments, env, log_path, machine):
        imports = HEAVY_IMPORTS
        if "SIMULATED_CARD" in machine:
            imports = [
                "tests.support.cards.machine",
                *imports,
                *HEAVY_IMPORTS_ON_A_CARD,
            ]
        if "SIMULATED_GUEST" in machine:
            imports = [guest.MACHINE, *imports]
        run = partial(_run, arguments, env, log_path, _compiled_cpp().name)
        self._process = start_in_a_fork(run, imports, machine)
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)


def start_in_a_fork(target, imports, env):
    """Of a process that has made those imports, in that environment."""
    parent = _parents[(*imports, *env.items())]
    parent.set_forkserver_preload(imports)
    process = multiprocessing.get_context("forkserver").Process(target=target)
    connect = parent.connect_to_new_process
    with (
        mock.patch.dict(os.environ, env),
        # Newer Pythons give the parent our path, whatever its PYTHONPATH says.
        mock.patch.object(sys, "path", _python_path(env) + sys.path),
        mock.patch.object(forkserver, "connect_to_new_process", connect),
    ):
        process.start()
    return process


@cache
def _compiled_cpp():
    return tempfile.TemporaryDirectory()


def _python_path(env):
    return [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]


def _run(arguments, env, log_path, compiled_cpp):
    os.setpgrp()
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update({"VLLM_WORKER_MULTIPROC_METHOD": "fork", **env})
    sys.path[:0] = _python_path(env)
    sys.argv = ["vllm", *arguments]

    if "SIMULATED_CARD" in env:
        assert "tests.support.cards.machine" in sys.modules, "its import failed"
    if "SIMULATED_GUEST" in env:
        assert guest.MACHINE in sys.modules, "its import failed"
    import torch
    from vllm.entrypoints.cli.main import main
    from vllm.utils import system_utils

    torch.set_num_threads(int(env.get("OMP_NUM_THREADS", torch.get_num_threads())))
    start_quickly()
    share_compiled_cpp(compiled_cpp)
    # An import asked whether CUDA exists, which torch counts as using it before a fork.
    system_utils.cuda_is_in_bad_fork = lambda: False
    main()
