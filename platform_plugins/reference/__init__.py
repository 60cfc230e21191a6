"""Holds a served model to Transformers' code, in float32 on the CPU, layer by layer.

Each layer gets the input that the served one got, and its weights straight from the
checkpoint. So an error cannot pile up, and the first layer that differs is at fault.
"""


class Unavailable(Exception):
    """Why there is nothing to compare with."""
