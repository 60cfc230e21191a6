"""Tell whether a running server, or a model on this machine, gives right answers."""

import argparse
import ipaddress
import json
import os
import re
import sys
from pathlib import Path

import httpx

from platform_plugins.cli.doctor.checkup import Checkup
from platform_plugins.cli.doctor.examination import examine
from platform_plugins.cli.doctor.report import Report
from platform_plugins.cli.endpoint import TIMEOUT, CannotTell, Endpoint

_SHORTEST = 128
_ADDRESS = r"([\w.-]+|\[[0-9a-fA-F:]+\]):\d+(/.*)?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.epilog = "After MODEL, every other flag goes to `vllm serve`."
    parser.set_defaults(others=[], error=parser.error)
    add = parser.add_argument
    add("target", metavar="URL|MODEL", nargs="?", help="a server, or a model to serve")
    add("--api-key", help="the server's key; on this machine, VLLM_API_KEY by default")
    add("--model", help="which of a server's models; by default its first")
    add("--prompt", help="also show the answer to this text")
    add("--max-length", type=int, metavar="TOKENS", help="of a test prompt")
    add("--deep", action="store_true", help="also try its whole context, and more")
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
    if args.max_length is not None and args.max_length < _SHORTEST:
        args.error(f"--max-length must be at least {_SHORTEST}")
    if re.fullmatch(_ADDRESS, target) and not os.path.exists(target):
        target = f"http://{target}"
    is_remote = target.startswith(("http://", "https://"))
    if is_remote and flags:
        args.error(f"a running server cannot take {flags[0]}")
    report = Report(target)

    def check_up(server: Endpoint) -> None:
        try:
            checkup = Checkup(server, report, _progress, args.max_length, args.deep)
            checkup.run(args.prompt)
        except CannotTell as why:
            report.interruption = str(why)

    try:
        if is_remote:
            with _connect(target, args.api_key, report) as client:
                check_up(Endpoint(client, args.model))
        else:
            model = filter(None, [args.target or args.model])
            examine([*model, *flags], report, args.prompt, check_up, _progress)
    except (CannotTell, httpx.InvalidURL) as why:
        report.interruption = str(why)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if not is_remote:
            raise
        report.interruption = f"Its replies are not the OpenAI API's ({error!r})."
    print(json.dumps(report.as_json(), indent=2) if args.json else report.render())
    if args.plot and (
        report.layers or report.reference or report.gaps or report.copying
    ):
        from platform_plugins.cli.doctor.plot import draw

        draw(report, args.plot)
    elif args.plot:
        print(f"{args.plot} was not written: nothing was measured.", file=sys.stderr)
    return report.status


def _connect(target: str, key: str | None, report: Report) -> httpx.Client:
    url = httpx.URL(target)
    report.model = str(url.copy_with(userinfo=b"", query=None))
    root = url.copy_with(
        path=re.sub("/v1(/|/models|/(chat/)?completions)?$", "", url.path) or "/"
    )
    # That variable's key is for this machine's server. No proxy may see it either.
    is_local = _is_this_machine(url.host)
    key = key or (os.environ.get("VLLM_API_KEY") if is_local else None)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(
        base_url=root, headers=headers, timeout=TIMEOUT, trust_env=not is_local
    )


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _progress(step: str) -> None:
    print(f"{step} ...", file=sys.stderr)


def _picture(name: str) -> Path:
    path = Path(name)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{name!r} must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path
