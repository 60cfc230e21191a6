"""The doctor's measurements as a picture."""

import math
import textwrap
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from platform_plugins.cli.doctor.report import Report

_LEAST_ERROR, _MOST_ERROR = 1e-7, 10


def draw(report: Report, path: Path) -> None:
    measured = {
        _errors: report.reference,
        _peaks: report.layers,
        _gaps: report.gaps,
        _copying: report.copying,
    }
    panels = [panel for panel, rows in measured.items() if rows]
    figure = Figure(figsize=(12, 1 + 3 * len(panels)), layout="constrained")
    for panel, (axes,) in zip(
        panels, figure.subplots(len(panels), squeeze=False), strict=True
    ):
        panel(axes, report)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    title = f"{report.model}\n{textwrap.fill(report.verdict, 110)}"
    figure.suptitle(title, fontsize="medium", parse_math=False)
    figure.savefig(path)


def _errors(axes: Axes, report: Report) -> None:
    worst = [found.worst for found in report.reference]
    places = range(len(worst))
    # A log scale has no place for 0 or infinity.
    heights = [100 * min(max(x.error, _LEAST_ERROR), _MOST_ERROR) for x in worst]
    colours = ["tab:red" if x.differs else "tab:blue" for x in worst]
    axes.bar(places, heights, color=colours, label="Error")
    tolerances = [100 * x.tolerance for x in worst]
    axes.step(places, tolerances, "k--", where="mid", label="Rounding explains")
    names = [found.layer.replace("embedding", "emb.") for found in report.reference]
    _name_layers(axes, names)
    axes.set(yscale="log", ylabel="% from Transformers in float32")


def _name_layers(axes: Axes, names: list[str]) -> None:
    step = 1 + len(names) // 40
    axes.set_xticks(range(0, len(names), step), names[::step], fontsize="small")
    axes.set(xlabel="Layer")


def _gaps(axes: Axes, report: Report) -> None:
    _lines(axes, report.gaps, ["Decoding", "After a cached prefix"])
    if report.gap_limit:
        label = "Rounding explains"
        axes.axhline(report.gap_limit, color="black", linestyle="--", label=label)
    axes.set(ylabel="Nats a token from a fresh prefill")
    axes.set_ylim(0, max(0.5, axes.get_ylim()[1]))


def _copying(axes: Axes, report: Report) -> None:
    _lines(
        axes, report.copying, ["New words", "A copy nearby", "A copy from the start"]
    )
    axes.set(ylabel="Loss, in nats a token", ylim=(0, None))


def _lines(axes: Axes, rows: list[Any], labels: list[str]) -> None:
    lengths, *columns = zip(*rows, strict=True)
    for column, label in zip(columns, labels, strict=True):
        axes.plot(lengths, column, marker="o", label=label)
    axes.set(xscale="log", xlabel="Tokens in the prompt")
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.minorticks_off()


def _peaks(axes: Axes, report: Report) -> None:
    finite = [layer.peak for layer in report.layers if math.isfinite(layer.peak)]
    # bfloat16's limit would flatten the bars, so float16's is drawn for every dtype.
    line = 65504.0
    top = 4 * max([line, *finite])
    heights = [x.peak if math.isfinite(x.peak) else top for x in report.layers]
    colours = [
        "tab:blue" if x.peak <= report.limit else "tab:red" for x in report.layers
    ]

    axes.bar(range(len(heights)), heights, color=colours)
    axes.axhline(line, color="black", linestyle="--", label="float16 ends at 65,504")
    _name_layers(axes, [layer.layer.rpartition(".")[2] for layer in report.layers])
    axes.set(yscale="log", ylim=(1, top), ylabel="Peak, before headroom")
