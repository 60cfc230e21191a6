"""When a comparison is tried again."""

import pytest

from platform_plugins.checks.agreement import Trial, first, repeated, typical


def outcome_of(cached_gaps):
    """With the number of trials that it took. A gap of None is a void trial."""
    asked, trials = [], {}

    def attempt(number):
        asked.append(number)
        yield []
        if cached_gaps[number] is None:
            return Trial(356, is_void=True)
        return Trial(356, decoding=0.004, cached=cached_gaps[number], limit=0.25)

    def run():
        trials.update((yield from repeated(attempt)))

    list(run())
    found = first(trials)
    return "void" if found.is_void else found.symptom, len(asked)


@pytest.mark.parametrize(
    ("gaps", "expected"),
    [
        ([0.005], (None, 1)),
        # SmolLM2 gave 0.106 after a bad hit, on a prompt that it did not quote from.
        ([0.106, 2, 2, 2], ("cached", 4)),
        ([0.106, 0.005], (None, 2)),
        ([0.106] * 5, (None, 3)),
        ([2, 0.005, 0.005, 0.005], (None, 4)),
    ],
)
def test_a_faint_gap_after_a_cached_prefix_gets_more_trials(gaps, expected):
    assert outcome_of(gaps) == expected


@pytest.mark.parametrize(
    ("gaps", "expected"),
    [
        ([None, 2, None, 2, 2], ("cached", 5)),
        ([None, 0.005], (None, 2)),
        ([2, *[None] * 14], ("void", 15)),
    ],
)
def test_a_trial_that_compares_nothing_is_not_a_pass(gaps, expected):
    assert outcome_of(gaps) == expected


@pytest.mark.parametrize(
    ("gaps", "expected"),
    [
        ([0.005], 0.005),
        # SmolLM2 gave 0.32 in a batch that mixes up requests, and usually 2 to 6.
        ([0.32, 3, 5], 3),
        ([0.3, 0.4, 0.9, 0.8, 1, 1.2], 0.9),
        # One large gap does not condemn a server that rounds coarsely.
        ([0.7, *[0.3] * 8], 0.3),
        ([0.3, 0.3, 0.3, 0.005], 0.3),
    ],
)
def test_a_faults_size_is_that_of_its_median_trial(gaps, expected):
    asked = []

    def attempt(number):
        asked.append(number)
        yield []
        return Trial(74, decoding=gaps[number], limit=0.25)

    def run():
        assert (yield from typical(attempt, 0.5)).gap == expected

    list(run())
    assert asked == list(range(len(gaps)))


@pytest.mark.parametrize(
    ("cached", "decoding", "is_wrong"),
    [
        (0.311, 0.005, True),  # SmolLM2 after a bad hit
        (0.18, 0.003, False),  # the same, but under the limit
        (0.3, 0.039, False),  # as far apart as a float8 cache sets the two
    ],
)
def test_a_doubtful_gap_after_a_hit_is_wrong_if_decoding_has_none(
    cached, decoding, is_wrong
):
    trial = Trial(356, decoding=decoding, cached=cached, limit=0.25)
    assert trial.is_wrong_past(0.5) == is_wrong
