"""The demo's lexicon."""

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
    """Singular and plural."""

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
