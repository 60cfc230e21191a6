"""One simulated card, with the plugins or without, that loads engines on request."""

import json
import os
import re
import shutil
import subprocess
import sys

from tests.stock.settings import engine_arguments
from tests.support import cards
from tests.support.server import REPOSITORY

_SHARDED = ("sharded_state", "runai_streamer_sharded")


class Machine:
    """Use it in a `with`."""

    def __init__(self, card, checkpoints, plugins):
        self._checkpoints = checkpoints
        env = os.environ | cards.ENVIRONMENT | {"SIMULATED_CARD": card}
        env |= {"OMP_NUM_THREADS": "1", "VLLM_CONFIGURE_LOGGING": "0"}
        env |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        env |= {"HF_HUB_OFFLINE": "1"} | ({} if plugins else {"VLLM_PLUGINS": ""})
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.stock.engine"],
            cwd=REPOSITORY,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def arguments(self, case):
        """Sharded formats read what this machine has saved from the same settings."""
        arguments = engine_arguments(case, self._checkpoints)
        if case["load format"] not in _SHARDED:
            return arguments
        saved = self._checkpoints.folder / f"saved {hash(tuple(case.items()))}"
        weights = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(arguments["model"], saved, ignore=weights, dirs_exist_ok=True)
        self.load(arguments | {"load_format": "auto", "save_to": str(saved)})
        return arguments | {"model": str(saved)}

    def load(self, arguments):
        """Its `log`, and its `facts` or else its `error`."""
        print(json.dumps(arguments), file=self._process.stdin, flush=True)
        outcome = json.loads(self._process.stdout.readline())
        # The executor's own error only points to its worker's.
        in_worker = re.findall(r"\b\w+Error: .*", outcome["log"])
        if "WorkerProc initialization failed" in outcome.get("error", "") and in_worker:
            outcome["error"] = in_worker[-1]
        return outcome
