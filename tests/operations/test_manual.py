"""The manual against the code."""

import argparse
import json
import re

import pytest

from platform_plugins import envs
from platform_plugins.engine.guarding.flags import add_flags
from platform_plugins.engine.guarding.metrics import counters
from platform_plugins.options import Options
from tests.support.server import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def table(heading):
    """Its rows in docs/options.md, by their first cell."""
    page = (REPOSITORY / "docs/options.md").read_text()
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = (
        line.strip("| ").split(" | ") for line in re.findall(r"^\| `.*", section, re.M)
    )
    return {first.strip("`"): rest for first, *rest in rows}


def test_every_option_with_its_flags_and_default():
    parser = argparse.ArgumentParser()
    parser.add_argument("--additional-config")
    add_flags(parser)
    flags = {action.dest: action.option_strings for action in parser._actions}
    rows = table("Options")
    assert set(rows) == set(Options.model_fields)
    for name, default in Options().model_dump(mode="json").items():
        assert re.findall("`(.*?)`", rows[name][0]) == flags[name]
        if default not in (None, {}):  # those are described in words
            assert rows[name][1].strip("`") == json.dumps(default).strip('["]')


def test_every_variable():
    assert set(table("Environment")) == set(envs.VARIABLES)


def test_every_counter_and_cause():
    assert set(table("Metrics")) == {metric.series for metric in counters()}
    page = (REPOSITORY / "docs/options.md").read_text()
    assert all(f"`{cause}`" in page for metric in counters() for cause in metric.causes)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
    for name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.M)
            slugs = [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
            ]
            assert anchor in slugs, f"{name}#{anchor}"
