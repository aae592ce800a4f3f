"""Draws sentences from the grammar."""

from collections.abc import Mapping
from pathlib import Path
from random import Random

from seqtrain.demo import words
from seqtrain.demo.grammar import DETERMINERS, Clause, Phrase, Word, sentence


def write_corpus(folder: Path, sizes: Mapping[str, int], seed: int) -> None:
    """SPLIT.en and SPLIT.de for each split. No sentence occurs twice, in one split or in two."""
    random = Random(seed)
    seen: set[str] = set()
    for split, size in sizes.items():
        pairs: list[tuple[str, str]] = []
        while len(pairs) < size:
            english, german = _sentence(random)
            if english not in seen:
                seen.add(english)
                pairs.append((english, german))
        for side, language in enumerate(("en", "de")):
            text = "".join(f"{pair[side]}\n" for pair in pairs)
            (folder / f"{split}.{language}").write_text(text, encoding="utf-8")


def _sentence(random: Random) -> tuple[str, str]:
    adverb = _word(random, words.ADVERBS) if random.random() < 0.4 else None
    subordinate = (_word(random, words.CONJUNCTIONS), _clause(random))
    return sentence(_clause(random), adverb, subordinate if random.random() < 0.35 else None)


def _clause(random: Random) -> Clause:
    verb = random.choice(words.BEING_VERBS + words.THING_VERBS)
    auxiliary = random.choice([None, words.PERFECT, random.choice(words.MODALS)])
    subject, object_ = _phrase(random, True), _phrase(random, verb in words.BEING_VERBS)
    return Clause(subject, verb, object_, auxiliary)


def _phrase(random: Random, is_being: bool) -> Phrase:
    determiner = random.choice(DETERMINERS)
    adjectives = words.BEING_ADJECTIVES if is_being else words.THING_ADJECTIVES
    return Phrase(
        determiner,
        random.choice(words.BEINGS if is_being else words.THINGS),
        plural=determiner != "a" and random.random() < 0.4,
        adjective=_word(random, adjectives) if random.random() < 0.5 else None,
    )


def _word(random: Random, translations: Mapping[str, str]) -> Word:
    return random.choice(list(translations.items()))
