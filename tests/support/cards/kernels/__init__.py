"""Plain PyTorch in place of the compiled kernels that vLLM calls on a card.

The operators and their schemas are the real extensions', except for ROCm's, which
PyPI's wheel lacks. Each stand-in sums as its source does: see docs/precision.md.
"""

import torch

_libraries = []


def stands_in_for(name, schema=None):
    """Registers a function for the operator. It gets the schema's names as keywords."""
    namespace, _, leaf = name.partition("::")

    def register(function):
        _libraries.append(library := torch.library.Library(namespace, "FRAGMENT"))
        if schema:
            library.define(leaf + schema)
        declared = getattr(
            getattr(torch.ops, namespace), leaf
        ).default._schema.arguments
        defaults = {argument.name: argument.default_value for argument in declared}

        def call(*args, **kwargs):
            return function(
                **defaults | dict(zip(defaults, args, strict=False)) | kwargs
            )

        library.impl(leaf, call, "CPU")
        return function

    return register


def install(card):
    from tests.support.cards.kernels import caches, float8, layers  # noqa: F401

    if card.is_amd:
        from tests.support.cards.kernels import radeon  # noqa: F401
    else:
        from tests.support.cards.kernels import flash, humming, marlin  # noqa: F401

        humming.install(card)
