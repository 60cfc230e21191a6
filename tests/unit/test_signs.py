"""Which requests earn a verification."""

import math

import pytest
import torch

from platform_plugins.guards.audit.signs import Signs, Trail, loops
from platform_plugins.kernels.row_scan import scan_rows

LOOP, PROSE = [1, 2, 3] * 12, list(range(36))


@pytest.fixture
def signs():
    signs = Signs(vocab_size=50_000)
    for step in range(200):
        signs.levels.add(3 + step / 100)
    return signs


def count_shown(signs, uncertainty, output):
    return sum(signs.are_shown(uncertainty, output) for _ in range(100))


def uncertainty_of(choices):
    """Of rows that each have that many equally likely tokens."""
    is_choice = torch.arange(50_000) < torch.tensor(choices)[:, None]
    trail = Trail(cached=0, loaded=0)
    trail.flags.extend(scan_rows(is_choice.log(), False, False, read=True).tolist())
    return trail.uncertainty()


def test_even_rows_are_as_uncertain_as_each_of_them():
    assert uncertainty_of([1] * 16) == 0
    last_16 = uncertainty_of([40_000] * 9 + [1000] * 16)
    assert last_16 == pytest.approx(math.log(1000), abs=0.125)


def test_salad_shows_though_it_is_sure_how_its_words_end(signs):
    assert signs.are_shown(uncertainty_of([2000, 2] * 8), PROSE)


def test_a_replys_first_words_need_more_to_show_than_a_whole_window(signs):
    assert not signs.are_shown(uncertainty_of([300] * 8), PROSE)
    assert signs.are_shown(uncertainty_of([300] * 16), PROSE)
    assert signs.are_shown(uncertainty_of([2000] * 4), PROSE)


def test_slightly_uncertain_text_leaves_some_verifications_for_loops(signs):
    assert count_shown(signs, signs.levels.high + 0.3, PROSE) == 4
    assert count_shown(signs, 0, LOOP) == 4


def test_word_salad_is_never_rationed(signs):
    count_shown(signs, 0, LOOP)
    assert count_shown(signs, signs.levels.high + 1, PROSE) == 100


def test_after_a_catch_loops_are_not_rationed(signs):
    count_shown(signs, 0, LOOP)
    signs.note_verdict(was_wrong=True)
    assert count_shown(signs, 0, LOOP) == 100


@pytest.mark.parametrize("period", range(1, 9))
def test_a_short_cycle_shows_within_16_tokens(period):
    assert not loops(PROSE)
    assert loops(PROSE + [100 + step % period for step in range(16)])
