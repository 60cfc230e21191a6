"""What recovery asks of the guard that cures overflows, in a worker."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from platform_plugins.guards.shared.peaks import Peak
from platform_plugins.guards.shared.sites import Plan, Structure


class NoHeadroom(Exception):
    """Why rescaling cannot cure a value."""


class Widener(ABC):
    """All ranks make each call together."""

    @property
    @abstractmethod
    def plan(self) -> Plan:
        """The one in effect."""

    @property
    @abstractmethod
    def structure(self) -> Structure:
        """Empty if nothing can be rescaled."""

    @abstractmethod
    def widen(self, bad: Peak) -> bool:
        """Returns whether cached keys and values are outdated. Raises `NoHeadroom`."""

    @abstractmethod
    def narrow(self, widenings: Plan) -> bool:
        """Undoes all others. Returns whether cached keys and values are outdated."""

    @abstractmethod
    def fold_and_recompile(self) -> Iterator[None]:
        """Gets the model's speed back. No step may run until this is exhausted."""
