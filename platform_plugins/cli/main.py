"""Parses the command line and runs one subcommand."""

import argparse
from collections.abc import Sequence

from platform_plugins import __version__
from platform_plugins.cli import info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-platform", description="Tools of vllm-platform-plugins."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", required=True)
    for name, command in {"info": info}.items():
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    return args.run(args)
