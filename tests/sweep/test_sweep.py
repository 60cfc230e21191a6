"""Every text architecture against docs/models.md, and against Transformers."""

import pytest

from tests.sweep import page
from tests.sweep.outcomes import FAULTS, RIGHT, architectures, outcomes

pytestmark = [pytest.mark.full, pytest.mark.each_release]


@pytest.mark.parametrize("architecture", architectures(), ids=page.short)
def test_it_is_served_rightly_or_refused_as_the_manual_says(architecture, tmp_path):
    found = outcomes(architecture, tmp_path)
    assert not FAULTS & set(found)
    listed = page.read().get(page.short(architecture))
    if page.is_of_this_vllm():
        assert found == listed
    elif listed:  # another release may serve more
        assert all(f in (RIGHT, e) for f, e in zip(found, listed, strict=True)), found


def test_the_manual_counts_its_own_rows_and_lists_nothing_else():
    listed = page.read()
    assert page.counts(listed) in page.PAGE.read_text()
    if page.is_of_this_vllm():
        assert set(listed) == set(map(page.short, architectures()))
