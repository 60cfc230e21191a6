"""Soaks a real `vllm serve` in mixed requests and injected faults."""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

from tests.soak.run import soak
from tests.support.models import Checkpoints


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.requests < 100 or args.clients < 1:
        parser.error("a soak needs at least 100 requests and one client")
    print(f"Sending {args.requests} requests from {args.clients} clients.", flush=True)
    log = io.StringIO()
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(log):
            model = Checkpoints(Path(folder)).tiny("qwen3")
            figures = soak(model, args.requests, args.clients, args.seed)
    except BaseException:
        print(log.getvalue())
        raise
    print(
        "Passed.", *(f"{name}: {value}" for name, value in figures.items()), sep="\n  "
    )


if __name__ == "__main__":
    main()
