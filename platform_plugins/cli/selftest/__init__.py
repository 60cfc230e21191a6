"""Check this machine's kernels against references, or a whole server with --serve."""

import argparse
import json
import platform
import re
import sys
import time
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import asdict
from importlib import import_module, metadata, util
from typing import TYPE_CHECKING, Any

from platform_plugins import __version__, envs
from platform_plugins.hardware import Presence, discover

# torch takes seconds to import, which `--help` and the other commands need not wait.
if TYPE_CHECKING:
    import torch

    from platform_plugins.kernels.conformance.runner import Check, Result

_REPORT = "vllm-platform-report.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        type=argparse.FileType("w"),
        help="write a report for a bug report to FILE, or else to standard output",
    )
    parser.add_argument(
        "--serve",
        action="store_true",
        help=f"check `vllm serve` on small models instead, and write {_REPORT}",
    )
    parser.add_argument("--bench", action="store_true", help="also time each case")
    parser.add_argument(
        "--tune",
        action="store_true",
        help="first look for faster launch settings for this GPU, and save them",
    )
    parser.add_argument(
        "--only",
        default="",
        metavar="TEXT",
        help="run the checks whose operation, kernel, case or model contains TEXT",
    )


def run(args: argparse.Namespace) -> int:
    if util.find_spec("torch") is None:
        raise SystemExit("selftest needs PyTorch, which is not installed.")
    if getattr(args, "serve", False):
        return _serve(args)
    with redirect_stdout(sys.stderr if args.json is sys.stdout else sys.stdout):
        tuning = {"tuning": _tune(args.only)} if getattr(args, "tune", False) else {}
        # What was tuned is then checked by the whole table of its operation.
        only = args.only.partition("/")[0] if tuning else args.only
        report = _test(only, args.bench) | tuning
        if tuning and _fails_a_tuned_kernel(report):
            from platform_plugins.cli.tune import undo

            undo(report["device"]["family"], tuning["tuning"])
    if args.json:
        print(json.dumps(report, indent=2), file=args.json, flush=True)
    return 0 if report["summary"]["passed"] and not report["summary"]["failed"] else 1


def _serve(args: argparse.Namespace) -> int:
    if args.bench or args.tune:
        raise SystemExit("--bench and --tune are for the kernels: leave out --serve.")
    if util.find_spec("vllm") is None:
        raise SystemExit("--serve needs vLLM, which is not installed.")
    vendor = _vendor_checks()
    from platform_plugins.cli.selftest.serving import prove

    try:
        file = args.json or open(_REPORT, "w")  # noqa: SIM115 - before minutes of work
    except OSError as error:
        raise SystemExit(f"{error}. Name another file with --json.") from None
    with redirect_stdout(sys.stderr if file is sys.stdout else sys.stdout):
        report = prove(args.only)
        print(f"The report is in {file.name}. It holds no private data.")
    # Last, since the servers want the whole device.
    print(
        json.dumps(_describe(_device(vendor)) | report, indent=2), file=file, flush=True
    )
    return 0 if report["passed"] else 1


def _device(vendor: Any) -> "torch.device":
    import torch

    default = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return vendor.open_device() if vendor else default


def _tune(only: str) -> dict[str, Any]:
    if _vendor_checks() is None:
        import torch

        if torch.cuda.is_available():
            from platform_plugins.cli.tune import Sizes, tune

            return tune(torch.device("cuda"), only, Sizes())
    raise SystemExit("--tune is for the Triton kernels, and torch sees no GPU here.")


def _fails_a_tuned_kernel(report: dict[str, Any]) -> bool:
    failed = {r["implementation"] for r in report["results"] if r["status"] == "failed"}
    return bool(failed & {"TRITON_PAGED", "triton"})


def _vendor_checks() -> Any:
    """The module that checks this machine's accelerator, if its package has one."""
    requested = envs.requested_hardware()
    for hardware in discover().values():
        if hardware.selftest is None or hardware.last_resort:
            continue
        if requested not in (None, hardware.name):
            continue
        detection = hardware.detect()
        if requested or detection.presence is Presence.USABLE:
            return import_module(hardware.selftest)
        if detection.presence is Presence.UNUSABLE:
            raise SystemExit(detection.reason)
    return None


def _test(only: str, bench: bool) -> dict[str, Any]:
    vendor = _vendor_checks()  # first: a broken install may not survive importing torch

    from platform_plugins.kernels.conformance.runner import Status, run_check

    started = time.monotonic()
    device = _device(vendor)
    machine = _describe(device)
    print(f"Checking kernels on {machine['device']['name']}")
    notes: list[str] = []
    checks = [
        check
        for check in (vendor.checks(device) if vendor else _collect(device, notes))
        if only.lower()
        in f"{check.operation} {check.implementation} {check.case}".lower()
    ]
    if not checks:
        notes.append(f"No check matches --only {only!r}.")
    results = []
    for number, check in enumerate(checks, 1):
        results.append(run_check(check, bench=bench))
        print(f"[{number:>3}/{len(checks)}] {_line(results[-1])}", flush=True)

    seconds = round(time.monotonic() - started)
    for status in (Status.UNSUPPORTED, Status.FAILED):
        if lines := [_line(result) for result in results if result.status is status]:
            print(f"\n{status.capitalize()}:", *lines, sep="\n  ")
    print(f"\nFinished in {seconds} s")
    for name in dict.fromkeys(result.implementation for result in results):
        counts = Counter(r.status for r in results if r.implementation == name)
        print(f"  {name}: " + ", ".join(f"{counts[s]} {s}" for s in Status))
    for note in notes:
        print(note)
    counts = Counter(result.status for result in results)
    return {
        **machine,
        "summary": {status.value: counts[status] for status in Status},
        "seconds": seconds,
        "notes": notes,
        "results": [asdict(result) for result in results],
    }


def _collect(device: "torch.device", notes: list[str]) -> list["Check"]:
    """Every check for the device. What is left out, and why, goes in `notes`."""
    from platform_plugins.kernels.conformance import OPERATIONS

    checks = [check for operation in OPERATIONS for check in operation.checks(device)]
    if device.type != "cuda":
        for hardware in discover().values():
            if hardware.last_resort and hardware.selftest:
                checks += import_module(hardware.selftest).checks(device)
        notes.append("Not checked: the GPU kernels, since torch sees no GPU.")
    elif util.find_spec("vllm") is None:
        notes.append("Not checked: vLLM's own kernels, since it is not installed.")
    else:
        from platform_plugins.attention import stock as stock_attention

        try:
            checks += stock_attention.checks(device)
        except Exception as error:  # noqa: BLE001 - ours can be checked without vLLM
            notes.append(f"Not checked: vLLM's own kernels, since it raised {error!r}.")
    return checks


def _line(result: "Result") -> str:
    detail = result.reason or f"error {result.error:.1e}"
    if result.microseconds is not None:
        detail += f", {result.microseconds:.1f} us"
    return (
        f"{result.implementation:<13}{result.case:<29}{result.dtype:<9}"
        f"{result.status}: {detail}"
    )


def _describe(device: "torch.device") -> dict[str, Any]:
    import torch

    from platform_plugins.kernels.chips import chip_of

    versions = {
        "vllm-platform-plugins": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
    }
    for package in metadata.distributions():
        # Vendors publish Triton, and their additions to torch, under several names.
        if re.search("^vllm$|triton|^torch[-_]", package.name or ""):
            versions[package.name] = package.version
    about: dict[str, Any] = {"name": f"the CPU ({platform.machine()})"}
    if device.type != "cpu":
        card = torch.get_device_module(device).get_device_properties(device)
        about = {"name": card.name, "memory_bytes": card.total_memory}
    if device.type == "cuda":
        chip = chip_of(device)
        about |= {"family": chip.family, "num_cores": chip.num_cores}
    return {"versions": versions, "device": about}
