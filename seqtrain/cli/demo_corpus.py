"""The demo's synthetic English-German corpus, which a word-for-word translation gets wrong.

German articles and adjectives agree with their noun in gender, number and case, and the verb picks
its object's case. The finite verb stands second in a main clause and last in a subordinate one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Literal, NamedTuple

Gender = Literal["m", "f", "n"]
Case = Literal["nominative", "accusative", "dative"]


class Noun(NamedTuple):
    english: str
    english_plural: str
    german: str
    german_plural: str
    gender: Gender


class Verb(NamedTuple):
    """Each language's forms are the infinitive, the third person singular and the participle."""

    english: tuple[str, str, str]
    german: tuple[str, str, str]
    case: Case = "accusative"


BEINGS = [
    Noun("man", "men", "Mann", "Männer", "m"),
    Noun("woman", "women", "Frau", "Frauen", "f"),
    Noun("child", "children", "Kind", "Kinder", "n"),
    Noun("girl", "girls", "Mädchen", "Mädchen", "n"),
    Noun("friend", "friends", "Freund", "Freunde", "m"),
    Noun("sister", "sisters", "Schwester", "Schwestern", "f"),
    Noun("brother", "brothers", "Bruder", "Brüder", "m"),
    Noun("aunt", "aunts", "Tante", "Tanten", "f"),
    Noun("teacher", "teachers", "Lehrer", "Lehrer", "m"),
    Noun("guest", "guests", "Gast", "Gäste", "m"),
]
THINGS = [
    Noun("book", "books", "Buch", "Bücher", "n"),
    Noun("table", "tables", "Tisch", "Tische", "m"),
    Noun("lamp", "lamps", "Lampe", "Lampen", "f"),
    Noun("car", "cars", "Auto", "Autos", "n"),
    Noun("key", "keys", "Schlüssel", "Schlüssel", "m"),
    Noun("bag", "bags", "Tasche", "Taschen", "f"),
    Noun("picture", "pictures", "Bild", "Bilder", "n"),
    Noun("chair", "chairs", "Stuhl", "Stühle", "m"),
]
BEING_ADJECTIVES = {"young": "jung", "old": "alt", "clever": "klug", "sad": "traurig"}
THING_ADJECTIVES = {"new": "neu", "old": "alt", "red": "rot", "small": "klein", "big": "groß"}

BEING_VERBS = [
    Verb(("see", "sees", "seen"), ("sehen", "sieht", "gesehen")),
    Verb(("hear", "hears", "heard"), ("hören", "hört", "gehört")),
    Verb(("visit", "visits", "visited"), ("besuchen", "besucht", "besucht")),
    Verb(("help", "helps", "helped"), ("helfen", "hilft", "geholfen"), "dative"),
    Verb(("thank", "thanks", "thanked"), ("danken", "dankt", "gedankt"), "dative"),
    Verb(("trust", "trusts", "trusted"), ("vertrauen", "vertraut", "vertraut"), "dative"),
]
THING_VERBS = [
    Verb(("buy", "buys", "bought"), ("kaufen", "kauft", "gekauft")),
    Verb(("sell", "sells", "sold"), ("verkaufen", "verkauft", "verkauft")),
    Verb(("find", "finds", "found"), ("finden", "findet", "gefunden")),
    Verb(("take", "takes", "taken"), ("nehmen", "nimmt", "genommen")),
    Verb(("bring", "brings", "brought"), ("bringen", "bringt", "gebracht")),
]


class Auxiliary(NamedTuple):
    """Each language's forms are the singular and the plural."""

    english: tuple[str, str]
    german: tuple[str, str]


PERFECT = Auxiliary(("has", "have"), ("hat", "haben"))
MODALS = [
    Auxiliary(("can", "can"), ("kann", "können")),
    Auxiliary(("must", "must"), ("muss", "müssen")),
    Auxiliary(("wants to", "want to"), ("will", "wollen")),
]
ADVERBS = {"today": "heute", "now": "jetzt", "perhaps": "vielleicht", "unfortunately": "leider"}
CONJUNCTIONS = {"because": "weil", "although": "obwohl", "if": "wenn"}


# The columns are masculine, feminine, neuter and plural.
_DEFINITE = {
    "nominative": ("der", "die", "das", "die"),
    "accusative": ("den", "die", "das", "die"),
    "dative": ("dem", "der", "dem", "den"),
}
_EIN_ENDINGS = {
    "nominative": ("", "e", "", "e"),
    "accusative": ("en", "e", "", "e"),
    "dative": ("em", "er", "em", "en"),
}
_WEAK_ENDINGS = {
    "nominative": ("e", "e", "e", "en"),
    "accusative": ("en", "e", "e", "en"),
    "dative": ("en", "en", "en", "en"),
}
_EIN_WORDS = {"a": "ein", "my": "mein", "our": "unser"}
DETERMINERS = ("the", *_EIN_WORDS)

Word = tuple[str, str]
"""An English word and its German translation."""


@dataclass(frozen=True)
class Phrase:
    determiner: str
    noun: Noun
    plural: bool = False
    adjective: Word | None = None

    def english(self) -> str:
        noun = self.noun.english_plural if self.plural else self.noun.english
        rest = f"{self.adjective[0]} {noun}" if self.adjective else noun
        takes_an = self.determiner == "a" and rest[0] in "aeiou"
        return f"{'an' if takes_an else self.determiner} {rest}"

    def german(self, case: Case) -> str:
        column = 3 if self.plural else "mfn".index(self.noun.gender)
        ending = _WEAK_ENDINGS[case][column]
        if self.determiner == "the":
            article = _DEFINITE[case][column]
        else:
            article = _EIN_WORDS[self.determiner] + _EIN_ENDINGS[case][column]
            if not _EIN_ENDINGS[case][column]:  # Then the adjective has to show the gender.
                ending = "er" if self.noun.gender == "m" else "es"
        noun = self.noun.german_plural if self.plural else self.noun.german
        if self.plural and case == "dative" and not noun.endswith(("n", "s")):
            noun += "n"
        adjective = [self.adjective[1] + ending] if self.adjective else []
        return " ".join([article, *adjective, noun])


@dataclass(frozen=True)
class Clause:
    subject: Phrase
    verb: Verb
    object: Phrase
    auxiliary: Auxiliary | None = None

    def english(self) -> str:
        verbs = self._verbs(self.verb.english, self.auxiliary and self.auxiliary.english)
        return " ".join([self.subject.english(), *verbs, self.object.english()])

    def german_main(self, opening: str | None) -> str:
        subject, finite, object_, rest = self._german_parts()
        start = [opening, finite, subject] if opening else [subject, finite]
        return " ".join([*start, object_, *rest])

    def german_subordinate(self) -> str:
        subject, finite, object_, rest = self._german_parts()
        return " ".join([subject, object_, *rest, finite])

    def _german_parts(self) -> tuple[str, str, str, list[str]]:
        finite, *rest = self._verbs(self.verb.german, self.auxiliary and self.auxiliary.german)
        return self.subject.german("nominative"), finite, self.object.german(self.verb.case), rest

    def _verbs(self, forms: tuple[str, str, str], auxiliary: tuple[str, str] | None) -> list[str]:
        """Return the clause's verbs, starting with the finite one."""
        infinitive, singular, participle = forms
        if auxiliary is None:
            return [infinitive if self.subject.plural else singular]
        main = participle if self.auxiliary == PERFECT else infinitive
        return [auxiliary[self.subject.plural], main]


def sentence(
    main: Clause, adverb: Word | None = None, subordinate: tuple[Word, Clause] | None = None
) -> tuple[str, str]:
    english = f"{adverb[0]} {main.english()}" if adverb else main.english()
    german = main.german_main(adverb[1] if adverb else None)
    if subordinate:
        conjunction, clause = subordinate
        english += f" {conjunction[0]} {clause.english()}"
        german += f", {conjunction[1]} {clause.german_subordinate()}"
    return _punctuate(english), _punctuate(german)


def _punctuate(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def write_corpus(folder: Path, sizes: Mapping[str, int], seed: int) -> None:
    """Write SPLIT.en and SPLIT.de for each split. No sentence occurs twice in the corpus."""
    random = Random(seed)
    seen: set[str] = set()
    for split, size in sizes.items():
        pairs: list[tuple[str, str]] = []
        while len(pairs) < size:
            english, german = _random_sentence(random)
            if english not in seen:
                seen.add(english)
                pairs.append((english, german))
        for side, language in enumerate(("en", "de")):
            text = "".join(f"{pair[side]}\n" for pair in pairs)
            (folder / f"{split}.{language}").write_text(text, encoding="utf-8")


def _random_sentence(random: Random) -> tuple[str, str]:
    adverb = _random_word(random, ADVERBS) if random.random() < 0.4 else None
    subordinate = (_random_word(random, CONJUNCTIONS), _random_clause(random))
    return sentence(_random_clause(random), adverb, subordinate if random.random() < 0.35 else None)


def _random_clause(random: Random) -> Clause:
    verb = random.choice(BEING_VERBS + THING_VERBS)
    auxiliary = random.choice([None, PERFECT, random.choice(MODALS)])
    subject, object_ = _random_phrase(random, True), _random_phrase(random, verb in BEING_VERBS)
    return Clause(subject, verb, object_, auxiliary)


def _random_phrase(random: Random, is_being: bool) -> Phrase:
    determiner = random.choice(DETERMINERS)
    adjectives = BEING_ADJECTIVES if is_being else THING_ADJECTIVES
    return Phrase(
        determiner,
        random.choice(BEINGS if is_being else THINGS),
        plural=determiner != "a" and random.random() < 0.4,
        adjective=_random_word(random, adjectives) if random.random() < 0.5 else None,
    )


def _random_word(random: Random, translations: Mapping[str, str]) -> Word:
    return random.choice(list(translations.items()))
