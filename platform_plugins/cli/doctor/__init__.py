"""Tell whether a running server, or a model on this machine, gives right answers."""

import argparse
import json
import os
import re
import sys
from pathlib import Path

import httpx

from platform_plugins.checks.asks import Answer
from platform_plugins.cli.doctor.checkup import Checkup
from platform_plugins.cli.doctor.examination import examine
from platform_plugins.cli.doctor.report import Finding, Report
from platform_plugins.cli.endpoint import TIMEOUT, CannotTell, Endpoint

_SHORTEST = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.epilog = "After MODEL, every other flag goes to `vllm serve`."
    parser.set_defaults(others=[], error=parser.error)
    add = parser.add_argument
    add("target", metavar="URL|MODEL", nargs="?", help="a server, or a model to serve")
    add("--api-key", default=os.environ.get("VLLM_API_KEY"), help="the server's key")
    add("--model", help="which of a server's models; by default its first")
    add("--prompt", help="also show the answer to this text")
    add(
        "--max-length",
        type=int,
        default=2048,
        metavar="TOKENS",
        help="of a test prompt",
    )
    add("--json", action="store_true", help="print JSON instead")
    add("--plot", metavar="FILE", type=_picture, help="draw it: .png, .svg or .pdf")
    # Named here so that they may also come before MODEL.
    for flags in (["--config"], ["--dtype"], ["--tensor-parallel-size", "-tp"]):
        add(*flags, help="as for `vllm serve`")


def run(args: argparse.Namespace) -> int:
    flags = list(args.others)
    for name in ("config", "dtype", "tensor_parallel_size"):
        if value := getattr(args, name):
            flags += [f"--{name.replace('_', '-')}", value]
    if not (target := args.target or args.model or args.config):
        args.error("give a server's URL, a model, or a --config that names one")
    if args.max_length < _SHORTEST:
        args.error(f"--max-length must be at least {_SHORTEST}")
    is_remote = target.startswith(("http://", "https://"))
    if is_remote and flags:
        args.error(f"a running server cannot take {flags[0]}")
    report = Report(target)

    def check_up(server: Endpoint) -> Answer:
        checkup = Checkup(server, report, _progress)
        try:
            checkup.run(args.prompt, args.max_length)
        except CannotTell as why:
            report.checks.append(Finding("the rest", "unsure", str(why)))
        return checkup.prose

    try:
        if is_remote:
            with _connect(args, report) as client:
                check_up(Endpoint(client, args.model))
        else:
            model = filter(None, [args.target or args.model])
            examine([*model, *flags], report, args.prompt, check_up, _progress)
    except (CannotTell, httpx.InvalidURL) as why:
        report.checks.append(Finding("the server", "unsure", str(why)))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if not is_remote:
            raise
        detail = f"Its replies are not the OpenAI API's ({error!r})."
        report.checks.append(Finding("the server", "unsure", detail))
    print(json.dumps(report.as_json(), indent=2) if args.json else report.render())
    if args.plot and (report.layers or report.gaps):
        from platform_plugins.cli.doctor.plot import draw

        draw(report, args.plot)
    elif args.plot:
        print(f"{args.plot} was not written: nothing was measured.", file=sys.stderr)
    return 1 if report.problem else 2 if report.doubt and is_remote else 0


def _connect(args: argparse.Namespace, report: Report) -> httpx.Client:
    url = httpx.URL(args.target)
    report.model = str(url.copy_with(userinfo=b"", query=None))
    root = url.copy_with(
        path=re.sub("/v1(/|/models|/(chat/)?completions)?$", "", url.path) or "/"
    )
    headers = {"Authorization": f"Bearer {args.api_key}"} if args.api_key else {}
    return httpx.Client(base_url=root, headers=headers, timeout=TIMEOUT)


def _progress(step: str) -> None:
    print(f"{step} ...", file=sys.stderr)


def _picture(name: str) -> Path:
    path = Path(name)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{name!r} must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path
