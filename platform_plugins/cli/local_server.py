"""A real `vllm serve`, on a socket that only this user can reach."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from platform_plugins import envs
from platform_plugins.cli.endpoint import TIMEOUT, Endpoint, Failed


class DidNotStart(Exception):
    """With the error that ended its log."""


class LocalServer(Endpoint):
    log_file: Path

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def call_workers(self, method: str, *args: str) -> list[str]:
        """It waits for as long as they take: a large model's layers take long."""
        body = {"method": method, "args": args}
        reply = self._send("POST", "collective_rpc", body, timeout=None)
        if not reply.is_success:
            raise Failed(f"{method} failed in a worker: {_last_error(self.log)}")
        return reply.json()["results"]

    def kernel_swaps(self) -> list[str]:
        """What the audit said of each kernel that it found wrong and replaced."""
        return re.findall(r"\] (.*so the audit serves with.*)", self.log)


@contextmanager
def serving(arguments: Sequence[str]) -> Iterator[LocalServer]:
    with tempfile.TemporaryDirectory(prefix="vllm-platform-") as folder:
        socket, log, key = f"{folder}/socket", Path(folder, "log"), "local"
        # These come last, so they win over the user's flags and --config.
        ours = ["--uds", socket, "--api-key", key, "--ssl-keyfile=", "--ssl-certfile="]
        program = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve"]
        env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "NO_COLOR": "1"}
        env[envs.GUARDS] = ""  # it is the guards that are being tried
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*program, *arguments, *ours],
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        client = httpx.Client(
            base_url="http://localhost",
            transport=httpx.HTTPTransport(uds=socket),
            headers={"Authorization": f"Bearer {key}"},
            timeout=TIMEOUT,
        )
        # So that `timeout` and `kill` end the server too.
        before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            while not _is_up(client):
                if process.poll() is not None:
                    raise DidNotStart(_last_error(log.read_text(errors="replace")))
                time.sleep(0.2)
            server = LocalServer(client)
            server.log_file = log
            yield server
        finally:
            signal.signal(signal.SIGTERM, before)
            client.close()
            _stop(process)


def _is_up(client: httpx.Client) -> bool:
    try:
        client.get("health")
    except httpx.TransportError:
        return False
    return True


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)
    with suppress(ProcessLookupError):  # the group is the server and its children
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _last_error(log: str) -> str:
    """The last error, or the engine's if that one only points further up."""
    text = re.sub(r"(?m)^\(\w+ pid=\d+\) ", "", log)
    errors = re.findall(
        r"(?m)^(?:[\w.]*(?:Error|Exception)|.*: error): (.*(?:\n  .*)*)", text
    )
    causes = [error for error in errors if "root cause above" not in error]
    cause = " ".join((causes or errors or [text[-500:]])[-1].split())
    return re.sub(r"^Engine core initialization failed\. (\w+Error: )?", "", cause)
