"""Tracks a hypothesis's progress through the phrases that it must contain, as fairseq does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Protocol

Phrase = tuple[int, ...]


class ConstraintState(Protocol):
    @property
    def tokens_met(self) -> int:
        """The number of tokens in the completed phrases and in the phrase that has begun."""

    @property
    def is_finished(self) -> bool: ...

    @property
    def is_at_phrase_end(self) -> bool:
        """Whether the tokens met end a phrase, and begin no longer one."""

    def next_tokens(self) -> set[int]:
        """Return the tokens that the search must consider next, however unlikely they are."""

    def after(self, token: int) -> "ConstraintState": ...


def first_state(phrases: Sequence[Sequence[int]], *, ordered: bool) -> ConstraintState:
    tuples = tuple(map(tuple, phrases))
    if ordered:
        return OrderedState(
            tuple(chain(*tuples)), frozenset(accumulate(map(len, tuples), initial=0))
        )
    return UnorderedState(tuples, missing=tuples)


@dataclass(frozen=True)
class OrderedState:
    """The phrases must appear in order. Breaking one off restarts from the first phrase."""

    tokens: Phrase
    """The tokens of all phrases, concatenated."""
    gaps: frozenset[int]
    """The values of `tokens_met` at which other text may follow: the phrase boundaries."""
    tokens_met: int = 0

    @property
    def is_finished(self) -> bool:
        return self.tokens_met == len(self.tokens)

    @property
    def is_at_phrase_end(self) -> bool:
        return self.tokens_met in self.gaps

    def next_tokens(self) -> set[int]:
        restart = self.tokens[:1] if self.tokens_met > 1 else ()
        return {*restart, *self.tokens[self.tokens_met : self.tokens_met + 1]}

    def after(self, token: int) -> "OrderedState":
        if not self.is_finished and token == self.tokens[self.tokens_met]:
            return replace(self, tokens_met=self.tokens_met + 1)
        if self.tokens_met in self.gaps:
            return self
        return replace(self, tokens_met=int(token == self.tokens[0]))


@dataclass(frozen=True)
class UnorderedState:
    """The phrases may appear in any order. A phrase is met once no longer phrase can match."""

    phrases: tuple[Phrase, ...]
    missing: tuple[Phrase, ...]
    begun: Phrase = ()
    """The most recent tokens, if they are the start of a missing phrase."""

    @property
    def tokens_met(self) -> int:
        return sum(map(len, self.phrases)) - sum(map(len, self.missing)) + len(self.begun)

    @property
    def is_finished(self) -> bool:
        return self.missing in ((), (self.begun,))

    @property
    def is_at_phrase_end(self) -> bool:
        return 0 < self.missing.count(self.begun) == self._count_starting(self.begun)

    def next_tokens(self) -> set[int]:
        size = len(self.begun)
        continuing = (p[size] for p in self.phrases if len(p) > size and p[:size] == self.begun)
        return {*(phrase[0] for phrase in self.phrases), *continuing}

    def after(self, token: int) -> "UnorderedState":
        if self._count_starting(longer := (*self.begun, token)):
            return replace(self, begun=longer)
        if not self.begun:
            return self
        missing = list(self.missing)
        if complete := [phrase for phrase in missing if self.begun[: len(phrase)] == phrase]:
            missing.remove(max(complete, key=len))
        # The phrase that was begun does not count as one that this token could start.
        starts_another = self._count_starting((token,)) > (token == self.begun[0])
        return UnorderedState(self.phrases, tuple(missing), (token,) if starts_another else ())

    def _count_starting(self, start: Phrase) -> int:
        return sum(phrase[: len(start)] == start for phrase in self.missing)
