"""Show the hardware found and why, versions, and the registered kernels."""

import argparse
import json
import platform
import sys
from contextlib import redirect_stdout
from importlib import util
from typing import Any

from platform_plugins import __version__
from platform_plugins.cli import torch_probe
from platform_plugins.engine.compat import installed_version
from platform_plugins.engine.platforms.selection import (
    Selection,
    detect,
    select,
    why_untouched,
)
from platform_plugins.guards.dispatcher import describe
from platform_plugins.hardware import Hardware, Software, discover
from platform_plugins.log import get_logger
from platform_plugins.options import read_options

logger = get_logger(__name__)

_PACKAGES = ("vllm", "torch", "triton", "transformers", "xgrammar")
_KERNEL_LISTS = {
    "attention_backends": "attention backends",
    "quantized_gemms": "quantized GEMMs",
    "dense_gemms": "dense GEMMs",
    "fp32_reductions": "fp32 reductions",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead")


def run(args: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # vLLM logs to stdout
        report = collect()
    print(json.dumps(report, indent=2) if args.json else render(report))
    return 1 if report["refused"] else 0


def collect() -> dict[str, Any]:
    installed = discover()
    software = [_software(item) for item in installed.values()]
    # Selecting imports torch, which a vendor's broken install can turn into an abort.
    torch_problem = (
        (None if util.find_spec("torch") else "PyTorch is not installed.")
        or " ".join(item.torch_problem for item in software if item.torch_problem)
        or torch_probe.import_failure()
    )
    selection = Selection(torch_problem, refused=True) if torch_problem else select()
    return {
        "selected": selection.hardware.name if selection.hardware else None,
        "reason": selection.reason,
        "refused": selection.refused,
        "guards": _guards(selection),
        "versions": {
            "vllm-platform-plugins": __version__,
            "python": platform.python_version(),
            **{name: installed_version(name) for name in _PACKAGES},
            **{name: v for item in software for name, v in item.versions.items()},
        },
        "hardware": {
            name: _describe(item, torch_imports=not torch_problem)
            for name, item in installed.items()
        },
    }


def render(report: dict[str, Any]) -> str:
    if report["refused"]:
        verdict = "none, and vLLM will refuse to start"
    else:
        verdict = report["selected"] or "none, so vLLM's own choice serves"
    lines = [
        f"Selected hardware: {verdict}",
        f"Why: {report['reason']}",
        f"Guards, by default: {report['guards']}",
        "",
        "Versions",
    ]
    for name, version in report["versions"].items():
        lines.append(f"  {name:<23}{version or 'not installed'}")
    for name, hardware in report["hardware"].items():
        lines += ["", f"{name}: {hardware['presence']} ({hardware['reason']})"]
        lines.append(f"  {'platform':<23}{hardware['platform']}")
        for key, title in _KERNEL_LISTS.items():
            lines.append(f"  {title:<23}{', '.join(hardware[key]) or 'none'}")
    return "\n".join(lines)


def _guards(selection: Selection) -> str:
    if why := (selection.refused and selection.reason) or why_untouched():
        return f"all off ({why})"
    return describe(read_options({}), {})


def _software(hardware: Hardware) -> Software:
    try:
        return hardware.software() if hardware.software else Software({})
    except Exception:
        # The rest of the report is most needed on a machine that is this broken.
        logger.exception("Reading the software of %s failed.", hardware.name)
        return Software({})


def _describe(hardware: Hardware, torch_imports: bool) -> dict[str, Any]:
    presence, reason = "unknown", "torch cannot be imported"
    if torch_imports or hardware.software:
        detection = detect(hardware)
        presence, reason = detection.presence.value, detection.reason
    return {
        "presence": presence,
        "reason": reason,
        "platform": hardware.platform,
        "attention_backends": [kernel.name for kernel in hardware.attention_backends],
        "quantized_gemms": [kernel.name for kernel in hardware.quantized_gemms],
        "dense_gemms": [kernel.name for kernel in hardware.dense_gemms],
        "fp32_reductions": list(hardware.fp32_reductions),
    }
