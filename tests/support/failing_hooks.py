"""A vLLM plugin that puts a bug into some of the guards' hooks.

`FAILING` has their paths, as `hooks` gives them. With `FAILING_RANK`, a worker's hook
fails only on that rank.
"""

import os
from pkgutil import resolve_name

from platform_plugins.guards import GUARDS
from platform_plugins.guards.base import ApiPart, SchedulerPart, SetupPart, WorkerPart

_BASES = {
    "setup": SetupPart,
    "api": ApiPart,
    "scheduler": SchedulerPart,
    "worker": WorkerPart,
}


def hooks(guard):
    """Every one that it overrides, as (guard, role, hook)."""
    (declared,) = (g for g in GUARDS if g.name == guard)
    return [
        (guard, role, name)
        for role, base in _BASES.items()
        if (path := getattr(declared, role))
        for name, value in vars(resolve_name(path)).items()
        if callable(value) and name in vars(base)
    ]


def register():
    for path in os.environ["FAILING"].split():
        guard, role, hook = path.split(".")
        (declared,) = (g for g in GUARDS if g.name == guard)
        part = resolve_name(getattr(declared, role))
        setattr(part, hook, _failing(getattr(part, hook)))


def _failing(hook):
    def failing(*args):
        from vllm.distributed import get_world_group

        rank = os.environ.get("FAILING_RANK")
        if rank is None or int(rank) == get_world_group().rank:
            print(f"A bug in {hook.__qualname__}.", flush=True)
            raise ZeroDivisionError("a bug")
        return hook(*args)

    return failing
