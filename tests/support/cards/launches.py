"""What a step asks of a simulated card. A kernel or a graph counts once."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction

from tests.support.cards.graphs import Graph


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.__name__:
            self.counts[operator.__name__] += 1
        return operator(*args, **kwargs or {})

    @contextmanager
    def counting(self):
        with (
            self._as_one(InterpretedFunction, "run", lambda kernel: kernel.fn.__name__),
            self._as_one(Graph, "replay", lambda _: "graph"),
            self,
        ):
            yield

    def _as_one(self, owner, method, name_of):
        stock = getattr(owner, method)

        def counted(launched, *args, **kwargs):
            self.counts[name_of(launched)] += 1
            with _disable_current_modes():
                return stock(launched, *args, **kwargs)

        return mock.patch.object(owner, method, counted)
