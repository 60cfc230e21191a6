"""Which requests earn a verification, once the weak signs' ration runs low."""

import pytest

from platform_plugins.guards.audit.signs import Signs, loops

LOOP, PROSE = [1, 2, 3] * 12, list(range(36))


@pytest.fixture
def signs():
    signs = Signs(vocab_size=50_000)
    for step in range(200):
        signs.levels.add(3 + step / 100)
    return signs


def count_shown(signs, uncertainty, output):
    return sum(signs.are_shown(uncertainty, output) for _ in range(100))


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
