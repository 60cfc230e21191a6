"""The doctor's table of peaks as a picture."""

import math
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from platform_plugins.cli.doctor.report import Report


def draw(report: Report, path: Path) -> None:
    finite = [layer.peak for layer in report.layers if math.isfinite(layer.peak)]
    # bfloat16's limit would flatten the bars, so float16's is drawn for every dtype.
    line = 65504.0
    top = 4 * max([line, *finite])
    heights = [x.peak if math.isfinite(x.peak) else top for x in report.layers]
    colours = [
        "tab:blue" if x.peak <= report.limit else "tab:red" for x in report.layers
    ]

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.bar(range(len(heights)), heights, color=colours)
    axes.axhline(line, color="black", linestyle="--", label="float16 ends at 65,504")
    names = [layer.layer.rpartition(".")[2] for layer in report.layers]
    step = 1 + len(names) // 40
    axes.set_xticks(range(0, len(names), step), names[::step], fontsize="small")
    axes.set(
        yscale="log", ylim=(1, top), xlabel="Layer", ylabel="Peak, before headroom"
    )
    title = f"{report.model}\n{textwrap.fill(report.verdict, 110)}"
    axes.set_title(title, fontsize="medium", parse_math=False)
    axes.legend(loc="upper left")
    figure.savefig(path)
