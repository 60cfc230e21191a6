"""Paired measurements, as ratios with their spread."""

import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    name: str
    unit: str
    ours: list[float]
    peer: list[float]
    """Each was measured straight before or after the same one of `ours`."""
    goal: float
    less_is_better: bool = False

    @property
    def ratios(self):
        """Above 1 where we are better."""
        pairs = zip(self.ours, self.peer, strict=True)
        return [
            peer / ours if self.less_is_better else ours / peer for ours, peer in pairs
        ]

    @property
    def ratio(self):
        return statistics.median(self.ratios)

    @property
    def met(self):
        return self.ratio >= self.goal

    def __str__(self):
        ours, peer = statistics.median(self.ours), statistics.median(self.peer)
        return (
            f"{self.name:<52}{ours:8.4g} beside {peer:<7.4g}{self.unit:<9}"
            f"{self.ratio:6.3f}x ({min(self.ratios):.3f} to {max(self.ratios):.3f})  "
            f"goal {self.goal:g}x: {'met' if self.met else 'MISSED'}"
        )


def take_turns(ours, peer, rounds):
    """Both lists of figures. Each goes first in every other round, since a shared
    machine's speed drifts."""
    figures = ([], [])
    for number in range(rounds):
        for side in (0, 1)[:: -1 if number % 2 else 1]:
            figures[side].append((ours, peer)[side]())
    return figures


def plot(comparisons, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.32 * len(comparisons)), layout="constrained")
    axes = figure.subplots()
    for row, each in enumerate(comparisons):
        spread = [[each.ratio - min(each.ratios)], [max(each.ratios) - each.ratio]]
        colour = "tab:blue" if each.met else "tab:red"
        axes.errorbar(each.ratio, row, xerr=spread, fmt="o", color=colour)
        axes.plot(each.goal, row, "k|", markersize=14)
    axes.set_yticks(range(len(comparisons)), [each.name for each in comparisons])
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(axis="x", alpha=0.3)
    axes.set_xlabel("Median and range; right is better. A bar is the goal, red a miss.")
    figure.savefig(path)
