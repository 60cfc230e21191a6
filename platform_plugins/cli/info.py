"""Show the hardware found and why, versions, and the registered kernels."""

import argparse
import json
import platform
import sys
from contextlib import redirect_stdout
from typing import Any

from platform_plugins import __version__
from platform_plugins.engine.compat import installed_version
from platform_plugins.engine.selection import detect, select
from platform_plugins.hardware import Hardware, discover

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
    selection = select()
    return {
        "selected": selection.hardware.name if selection.hardware else None,
        "reason": selection.reason,
        "refused": selection.refused,
        "versions": {
            "vllm-platform-plugins": __version__,
            "python": platform.python_version(),
            **{name: installed_version(name) for name in _PACKAGES},
        },
        "hardware": {name: _describe(item) for name, item in discover().items()},
    }


def render(report: dict[str, Any]) -> str:
    if report["refused"]:
        verdict = "none, and vLLM will refuse to start"
    else:
        verdict = report["selected"] or "none, so the guards are off"
    lines = [
        f"Selected hardware: {verdict}",
        f"Why: {report['reason']}",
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


def _describe(hardware: Hardware) -> dict[str, Any]:
    detection = detect(hardware)
    return {
        "presence": detection.presence.value,
        "reason": detection.reason,
        "platform": hardware.platform,
        "attention_backends": [kernel.name for kernel in hardware.attention_backends],
        "quantized_gemms": [kernel.name for kernel in hardware.quantized_gemms],
        "dense_gemms": [kernel.name for kernel in hardware.dense_gemms],
        "fp32_reductions": list(hardware.fp32_reductions),
    }
