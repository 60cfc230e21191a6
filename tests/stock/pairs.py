"""Finds few cases that stock vLLM loads, in which every pair of values meets.

Most combinations fail in vLLM itself, and a case that fails shows none of its pairs.
So each case is chosen from what the earlier ones have shown.
"""

import random
import re
from collections import Counter
from itertools import combinations, product

# Some values load only with another model or dtype. The first has most kinds of layer.
_CONTEXTS = (
    {"model": "experts"},
    {},
    {"model": "mla", "dtype": "bfloat16"},
    {"model": "experts", "dtype": "bfloat16"},
)
_CHIPS_FOR_A_PAIR = 2


class Cover:
    """A value is a setting's name with its value. `error_of(case)` loads a case on
    the chip at hand, and gives None if that works."""

    def __init__(self, settings):
        self._settings = settings
        self._defaults = {name: values[0] for name, values in settings.items()}
        self.values = [(name, v) for name, values in settings.items() for v in values]
        self.witnesses = {}
        """For each chip, a case that loads with each value."""
        self.covered = set()
        self._attempts = Counter()
        self._blamed = {}
        self._refused = []
        """Sets of values that failed together, which later cases avoid if they can."""
        self._chance = random.Random(0)

    def try_values(self, chip, error_of):
        witnesses = self.witnesses[chip] = {}
        for name, value in self.values:
            cases = (self._defaults | more | {name: value} for more in _CONTEXTS)
            if case := next((c for c in cases if error_of(c) is None), None):
                witnesses[name, value] = case
                self.covered |= _pairs(case)

    def try_pairs(self, chip, error_of):
        """This chip's share of those that are left. Call `try_values` on all first."""
        chips = list(self.witnesses)
        later = [self.witnesses[other] for other in chips[chips.index(chip) + 1 :]]
        witnesses = self.witnesses[chip]
        left = [pair for pair in self.pairs(witnesses) if pair not in self.covered]
        self._chance.shuffle(left)
        for pair in left:
            others = sum(pair <= values.keys() for values in later)
            is_done = pair in self.covered or self._attempts[pair] >= _CHIPS_FOR_A_PAIR
            if not is_done and self._chance.random() * (1 + others) < 1:
                self._attempts[pair] += 1
                self._try_pair(pair, witnesses, error_of)

    def pairs(self, values):
        pairs = combinations(values, 2)
        return [frozenset((a, b)) for a, b in pairs if a[0] != b[0]]

    def _try_pair(self, pair, witnesses, error_of):
        """With as many new pairs as may be, and failing that alone."""
        alone = dict(self._defaults)
        for value in sorted(pair, key=repr):
            alone |= witnesses[value].items() - self._defaults.items()
        alone |= dict(pair)
        case = alone
        if self._is_promising(alone):
            case = self._fill(alone, dict(pair), witnesses)
        if (error := error_of(case)) is not None:
            names = self._blame(case, error, error_of)
            if len(names) < 2:  # each value loads in some case
                names = names | dict(pair).keys()
            self._refused.append({(name, case[name]) for name in names})
            if error_of(case := alone) is not None:
                return
        self.covered |= _pairs(case)

    def _is_promising(self, case):
        return not any(values <= case.items() for values in self._refused)

    def _fill(self, case, fixed, witnesses):
        free = [name for name in self._settings if name not in fixed]
        self._chance.shuffle(free)
        for name in free:
            options = [case | {name: value} for n, value in witnesses if n == name]
            self._chance.shuffle(options)
            sound = filter(self._is_promising, options)
            case = max(sound, key=lambda c: len(_pairs(c) - self.covered), default=case)
        return case

    def _blame(self, case, error, error_of):
        """The settings that this kind of error depends on. It is only a hint."""
        kind = _kind(error)
        if kind not in self._blamed:
            self._blamed[kind] = {
                name
                for name, other in product(case, (self._defaults, {"model": "mla"}))
                if other.get(name, case[name]) != case[name]
                and _kind(error_of(case | {name: other[name]})) != kind
            }
        return self._blamed[kind]


def fewest(cases):
    """Those that still hold every pair, and every choice of a matmul's kernel.
    Each case has its chip among its values."""

    def shown_by(case):
        deciding = ("chip", "model", "quantization", "dtype")
        return {*_pairs(case), tuple(case[name] for name in deciding)}

    left = [(case, shown_by(case)) for case in cases]
    while left:
        best, shown = max(left, key=lambda item: len(item[1]))
        yield best
        left = [(case, new) for case, other in left if (new := other - shown)]


def describe(cases):
    values = {value for case in cases for value in case.items()}
    pairs = set().union(*map(_pairs, cases))
    possible = sum(a[0] != b[0] for a, b in combinations(values, 2))
    return f"They hold {len(values)} values, and {len(pairs)} of {possible} pairs."


def _pairs(case):
    return set(map(frozenset, combinations(case.items(), 2)))


def _kind(error):
    """Its first words, without the names and numbers that vary."""
    return error and tuple(re.findall(r"(?<= )[a-z]+(?= )", error)[:10])
