"""Drafts by prompt lookup: the tokens that followed the last time that the text ended like this.

A step checks drafts as it chooses tokens. Each token is chosen just as it would be without them,
from the same draw, and the row of a draft is used only if that choice was the draft. So the text,
and its distribution, do not change.
"""

import sys
from bisect import bisect_right
from collections.abc import Iterator

#: The lengths of n-gram that are looked up.
_NGRAMS = (2, 3, 4, 6, 8, 12, 16)
#: Matches from each of these lengths on have a chance to go on, which starts at the prior.
_LENGTHS, _PRIORS = (2, 3, 4, 8, 16), (0.25, 0.4, 0.55, 0.75, 0.92)
#: How far each outcome moves a chance.
_RATE = 0.08


class PromptLookup:
    """For one sequence, whose `tokens` it watches.

    It learns from every guess, drafted or not, so a text that does not repeat itself pays only for
    the lookups.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens, self._chances = tokens, list(_PRIORS)
        #: A character for each token, since strings can be searched quickly.
        self._text = "".join(map(_character, tokens))
        #: The place of the guess for the next token, and the length of the match before it.
        self._source = self._matched = 0

    def update(self) -> None:
        """After a token was appended."""
        self._text += _character(token := self._tokens[-1])
        if self._matched:
            is_right, kind = self._tokens[self._source] == token, _kind_of(self._matched)
            self._chances[kind] += _RATE * (is_right - self._chances[kind])
            if is_right:
                self._source, self._matched = self._source + 1, self._matched + 1
                return
        end, self._matched = len(self._text) - 1, 0
        for size in _NGRAMS:
            if (start := self._text.rfind(self._text[-size:], 0, end)) < 0:
                break
            self._source = end = start + size
            self._matched = size

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Each next token, with the chance that it and all before it are right."""
        chance, period, ahead = 1.0, len(self._tokens) - self._source, 0
        while self._matched:
            chance *= self._chances[_kind_of(self._matched + ahead)]
            yield self._tokens[self._source + ahead % period], chance
            ahead += 1


def _kind_of(matched: int) -> int:
    return bisect_right(_LENGTHS, matched) - 1


def _character(token: int) -> str:
    return chr(token % sys.maxunicode)
