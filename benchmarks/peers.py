"""What the CPU platform is measured beside."""

import contextlib
import subprocess
import tempfile
import time

import requests
import torch

from tests.support.ports import free_port

CONTEXT = 2304


@contextlib.contextmanager
def llama_server(program, model, clients):
    """The URL of llama.cpp's server, on as many threads as vLLM takes."""
    port = free_port()
    flags = {
        "--model": model,
        "--host": "127.0.0.1",
        "--port": port,
        "--threads": torch.get_num_threads(),
        "--parallel": clients,
        "--ctx-size": clients * CONTEXT,
        "--cache-ram": 0,  # it would copy each finished prompt, and none comes twice
    }
    command = [program, *(str(part) for flag in flags.items() for part in flag)]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        try:
            while not _is_ready(url):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{program} exited:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield url
        finally:
            process.kill()
            process.wait()


def _is_ready(url):
    try:
        return requests.get(f"{url}/health", timeout=30).ok
    except requests.ConnectionError:
        return False


class BatchedTransformers:
    def __init__(self, name, dtype):
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()

    def output_rate(self, clients, num_tokens=128):
        """As `load.output_rate`, with every client in one call to `generate`."""
        prompts = torch.randint(200, 20_000, (clients, 16))
        started = time.perf_counter()
        self._model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            min_new_tokens=num_tokens,
            max_new_tokens=num_tokens,
        )
        return clients * num_tokens / (time.perf_counter() - started)
