"""Captures launches in a graph, and times them."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Launch = Callable[[], object]


def capture(launches: Sequence[Launch]) -> torch.cuda.CUDAGraph:
    for launch in launches:
        launch()  # compiling and loading a kernel cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for launch in launches:
            launch()
    return graph


def microseconds(
    launches: Sequence[Launch], device: torch.device, repeats: int = 9
) -> float:
    """The median time of one launch. Under CUDA, Python's share is left out."""
    if device.type != "cuda":
        timings = [_by_host_clock(launches, device) for _ in range(repeats)]
        return statistics.median(timings) / len(launches)
    # Starting a graph takes as long as a small kernel, so each holds several.
    launches = list(launches) * -(-8 // len(launches))
    graph = capture(launches)
    graph.replay()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    timings = [events[i].elapsed_time(events[i + 1]) * 1e3 for i in range(repeats)]
    return statistics.median(timings) / len(launches)


def _by_host_clock(launches: Sequence[Launch], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for launch in launches:
        launch()
    synchronize()
    return (time.perf_counter() - start) * 1e6
