"""Stands in for CANN's Python binding, with which Ray counts the cards."""

from types import SimpleNamespace

rt = SimpleNamespace(get_device_count=lambda: (8, 0))


def get_soc_name():
    return "Ascend910B3"
