"""Sentences that a word-for-word translation gets wrong.

German articles and adjectives agree with their noun in gender, number and case, and the verb picks
its object's case. The finite verb stands second in a main clause and last in a subordinate one.
"""

from dataclasses import dataclass

from seqtrain.demo.words import PERFECT, Auxiliary, Case, Noun, Verb

# Masculine, feminine, neuter, plural.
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
"""English, German."""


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
            if not _EIN_ENDINGS[case][column]:  # a bare article leaves the gender to the adjective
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
        """The finite verb first."""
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
    return _written(english), _written(german)


def _written(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
