"""Tell whether a model overflows on this machine, where, and what is done about it."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platform_plugins.cli.doctor.report import MAX_PROMPT_TOKENS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="as for `vllm serve`")
    parser.add_argument(
        "--dtype",
        default="auto",
        choices=["auto", "half", "float16", "bfloat16", "float", "float32"],
    )
    parser.add_argument(
        "--prompt", help=f"also try this text, of up to {MAX_PROMPT_TOKENS} tokens"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead")
    parser.add_argument(
        "--plot",
        metavar="FILE",
        type=_picture,
        help="draw the peaks: .png, .svg or .pdf",
    )
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1)
    parser.add_argument("--trust-remote-code", action="store_true")


def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    # In this process, a refusal to load comes back as itself.
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    with _stdout_to_stderr():
        from platform_plugins.cli.doctor.examination import examine

        report = examine(args, lambda step: print(f"{step} ...", file=sys.stderr))
    print(json.dumps(report.as_json(), indent=2) if args.json else report.render())
    if args.plot and report.layers:
        from platform_plugins.cli.doctor.plot import draw

        draw(report, args.plot)
    elif args.plot:
        print(f"{args.plot} was not written: nothing was measured.", file=sys.stderr)
    return 0 if report.healthy else 1


def _picture(name: str) -> Path:
    path = Path(name)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{name!r} must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """vLLM, its workers and Gloo all write to the descriptor."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
