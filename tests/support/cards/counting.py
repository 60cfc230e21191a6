"""How often graphs and compiled code have run in this process."""

from collections import Counter

counts = Counter()


def count_on_a_real_card():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch.cuda import CUDAGraph

    _count(CUDAGraph, "capture_end", "captures")
    _count(CUDAGraph, "replay", "replays")
    _count(CachingAutotuner, "run", "compiled kernels")


def _count(owner, method, name):
    stock = getattr(owner, method)

    def counted(*args, **kwargs):
        counts[name] += 1
        return stock(*args, **kwargs)

    setattr(owner, method, counted)
