"""A real `vllm serve` on the loopback interface."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support import cards, npu
from tests.support.launcher import ForkedVllm
from tests.support.npu import guest
from tests.support.ports import free_port

REPOSITORY = Path(__file__).parents[2]
PROBE = ("--worker-extension-cls", "tests.support.probe.Probe")


class StartupError(Exception):
    """The server exited before it was ready. The message is its log."""


class Server:
    """Use it in a `with`. `fresh` runs the installed command in a new interpreter,
    which anything that vLLM reads from the environment at import needs. `card` is
    the name of a simulated card. `command` is another environment's `vllm`, which
    is not shown the checkout. `site` is a folder with more packages. On a simulated
    card the audit takes 20 s and more, so only `audit` leaves it on."""

    def __init__(
        self,
        model,
        *flags,
        env=None,
        fresh=False,
        card=None,
        show_log=True,
        command=None,
        site=None,
        audit=False,
        port=None,
    ):
        self.port = port = port or free_port()
        self.model = str(model)
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=300
        )
        self._arguments = [
            "serve",
            self.model,
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        self._arguments += [str(flag) for flag in flags]
        self._env = {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on the loopback
            **(env or {}),
        }
        if _is_tiny(Path(model)):
            # Its operators are over before a second thread has woken.
            self._env.setdefault("OMP_NUM_THREADS", "1")
        if PROBE[0] in flags:
            self._env["VLLM_SERVER_DEV_MODE"] = "1"
        self._command = [Path(sys.executable).with_name("vllm")] if fresh else None
        self._paths = [] if command else [str(REPOSITORY)]
        if command:
            self._command = [command]
            self._env |= {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}
        self._machine = npu.ENVIRONMENT if card == npu.CARD else {}
        if card == guest.CARD:
            self._machine = guest.environment()
        elif cards.REAL and card in (None, cards.REAL):
            self._command = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
            if "PYTEST_XDIST_WORKER" in os.environ:
                self._arguments[2:2] = cards.SHARING
            if card:
                self._arguments[2:2] = cards.SIZES
        elif card in cards.CARDS:
            simulation = {"SIMULATED_CARD": card, "PYTHONPATH": str(REPOSITORY)}
            self._machine = cards.ENVIRONMENT | simulation
            self._arguments[2:2] = cards.SIZES
            if self._env.get("VLLM_PLATFORM_HARDWARE") == "none":
                self._machine["VLLM_PLATFORM_HARDWARE"] = "none"
            elif not audit:
                self._arguments.insert(2, "--no-audit")
        if site:
            paths = f"{site}{os.pathsep}{REPOSITORY}"
            self._machine = self._machine | {"PYTHONPATH": paths}
        self._env = self._machine | self._env
        self._show_log = show_log

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")
        started = time.monotonic()
        self.process = self._launch()
        try:
            while not self.healthy():
                if self.process.poll() is not None or time.monotonic() > started + 480:
                    raise StartupError(self.log)
                time.sleep(0.2)
        except BaseException:
            self._stop()
            raise
        self.startup_seconds = time.monotonic() - started
        return self

    def __exit__(self, *_):
        if self._show_log:
            # pytest shows it if the test failed
            print(re.sub(".* Route: /.*\n", "", self.log)[-20_000:])
        self._stop()

    def _launch(self):
        if self._command is None:
            return ForkedVllm(self._arguments, self._env, self._log.name, self._machine)
        env = {**os.environ, **self._env}
        paths = [env.get("PYTHONPATH"), *self._paths]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return subprocess.Popen(
            [*self._command, *self._arguments],
            env=env,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            # In a session of its own, Linux would ignore the other lane's niceness.
            process_group=0,
        )

    def _stop(self):
        # The process group holds exactly the server and its children.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def cap_memory(self, growth=3 << 30):
        """Call it before any oversized input, which could take the machine down."""
        parent = psutil.Process(self.process.pid)
        for process in (parent, *parent.children(recursive=True)):
            limit = process.memory_info().data + growth
            process.rlimit(psutil.RLIMIT_DATA, (limit, limit))

    def healthy(self):
        try:
            return requests.get(f"{self.url}/health", timeout=30).ok
        except requests.ConnectionError:
            return False

    def request(self, prompt, max_tokens=8, **parameters):
        """One completion, greedy unless told otherwise, as the client's own object."""
        stream = parameters.pop("stream", False)
        defaults = {"temperature": 0, "return_token_ids": True}
        return self.client.completions.create(
            model=self.model,
            prompt=prompt,
            max_tokens=max_tokens,
            stream=stream,
            extra_body=defaults | parameters,
        )

    def complete(self, prompt, max_tokens=8, **parameters):
        return self.request(prompt, max_tokens, **parameters).choices[0]

    def complete_together(self, prompts, max_tokens=8, **parameters):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(
                pool.map(lambda p: self.complete(p, max_tokens, **parameters), prompts)
            )

    def post(self, path, **body):
        """As it comes, for what the client's own types would refuse."""
        body = {"model": self.model, **body}
        headers = {"Content-Type": "application/json"}
        url = self.url + path
        return requests.post(url, json.dumps(body), headers=headers, timeout=300)

    def metric(self, name, **labels):
        """The sum of the matching series, of which there must be at least one."""
        text = requests.get(f"{self.url}/metrics", timeout=30).text
        values = [
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"/metrics has no {name} with {labels}"
        return sum(values)

    def reset_prefix_cache(self):
        requests.post(f"{self.url}/reset_prefix_cache", timeout=30).raise_for_status()

    def call_workers(self, method, *args, timeout=120):
        body = {"method": method, "args": args}
        reply = requests.post(f"{self.url}/collective_rpc", json=body, timeout=timeout)
        reply.raise_for_status()
        return reply.json()["results"]

    def probe(self, method, **arguments):
        """Calls a method of `Probe` in every worker, and returns each one's result."""
        results = self.call_workers("probe", method, json.dumps(arguments))
        return [json.loads(result) for result in results]


def _is_tiny(model):
    files = [model] if model.is_file() else list(model.glob("*.safetensors"))
    return bool(files) and sum(file.stat().st_size for file in files) < 20 << 20


def startup_error(model, *flags, **options):
    """The log of a server that must refuse to start."""
    try:
        with Server(model, *flags, **options):
            pass
    except StartupError as error:
        return str(error)
    raise AssertionError("the server started")
