"""Serves a tiny model of each architecture, and writes docs/models.md."""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path

from tests.sweep import page
from tests.sweep.outcomes import FAULTS, architectures, outcomes


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("architecture", nargs="*", help="by default, all of them")
    known = {page.short(name): name for name in architectures()}
    chosen = [page.short(name) for name in parser.parse_args().architecture] or known
    if unknown := [name for name in chosen if name not in known]:
        parser.error(f"vLLM or Transformers does not define {', '.join(unknown)}")
    results = {name: pair for name, pair in page.read().items() if name in known}
    for name in chosen:
        log = io.StringIO()
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(log):
            results[name] = outcomes(known[name], Path(folder))
        if FAULTS & set(results[name]):
            print(log.getvalue())
        print(name, *results[name], sep=" | ", flush=True)
        page.write(results)
    print(page.counts(results))
    sys.exit(any(FAULTS & set(pair) for pair in results.values()))


if __name__ == "__main__":
    main()
