"""The guards, in the order in which their parts are called."""

from platform_plugins.guards import (
    audit,
    headroom,
    preflight,
    recovery,
    runaway,
    sentinel,
)

GUARDS = [
    preflight.GUARD,
    headroom.GUARD,
    sentinel.GUARD,
    recovery.GUARD,
    runaway.GUARD,
    audit.GUARD,
]
