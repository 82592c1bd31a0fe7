"""Pairs a module's names with those of a checkpoint or a store."""

import collections
from collections.abc import Collection, Iterable, Iterator

from ._core import UNSAVED
from ._errors import ArgumentError
from ._sources import Source, Spelling

# What to take off the front of a module's names, and what to put there.
_Shift = tuple[str, str]


def match(wanted: Collection[str], spellings: Iterable[Spelling]) -> dict[str, Source]:
    """The source for each wanted name that has any, by the first spelling that fits most.

    One prefix may be missing or extra. It is the same for all names, so that a module is never
    pieced together from several parts of a checkpoint.
    """
    return max((_match_spelling(wanted, spelling) for spelling in spellings), key=len)


def _match_spelling(wanted: Collection[str], stored: Spelling) -> dict[str, Source]:
    exact = _pair(wanted, stored, ("", ""))
    gains = collections.Counter(
        [("", prefix) for name in stored for prefix, rest in _splits(name) if rest in wanted]
        + [(prefix, "") for name in wanted for prefix, rest in _splits(name) if rest in stored]
    )
    # With many layers, the number of each is a prefix that fits a few names.
    best = gains.most_common(8)
    trials = {shift: _pair(wanted, stored, shift) for shift, _ in best}
    most = max(map(len, trials.values()), default=0)
    if most <= len(exact):
        return exact
    winners = [shift for shift, pairs in trials.items() if len(pairs) == most]
    if len(winners) > 1:
        choices = " and ".join(repr(dropped or added) for dropped, added in sorted(winners))
        raise ArgumentError(
            f"cannot tell which arrays are the module's: the prefixes {choices} fit equally well. "
            "Choose with `rename`"
        )
    return trials[winners[0]]


def _pair(wanted: Iterable[str], stored: Spelling, shift: _Shift) -> dict[str, Source]:
    """Empty if the shift would give two names one array."""
    dropped, added = shift
    pairs = {}
    for name in wanted:
        mark, plain = _unmarked(name)
        if (shifted := mark + added + plain.removeprefix(dropped)) in stored:
            pairs[name] = stored[shifted]
    return pairs if len(set(pairs.values())) == len(pairs) else {}


def _unmarked(name: str) -> tuple[str, str]:
    return (UNSAVED, name.removeprefix(UNSAVED)) if name.startswith(UNSAVED) else ("", name)


def _splits(name: str) -> Iterator[tuple[str, str]]:
    if not name.startswith(UNSAVED):
        yield from ((name[: at + 1], name[at + 1 :]) for at, c in enumerate(name) if c == ".")
