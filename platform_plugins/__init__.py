"""The core that every hardware package shares."""

__version__ = "0.1.0"
