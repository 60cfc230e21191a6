"""Parses the command line and runs one subcommand."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from platform_plugins import __version__

_COMMANDS = ("info", "doctor", "selftest")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-platform", description="Tools of vllm-platform-plugins."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", required=True)
    argv = sys.argv[1:] if argv is None else argv
    # `selftest` runs with only torch and Triton, where the others cannot be imported.
    for name in [name for name in argv[:1] if name in _COMMANDS] or _COMMANDS:
        command = import_module(f"platform_plugins.cli.{name}")
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    args, others = parser.parse_known_args(argv)
    if others and "others" not in args:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    args.others = others
    return args.run(args)
