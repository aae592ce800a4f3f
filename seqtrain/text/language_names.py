"""Recognises a language in the name of a column, a key, an attribute or a file."""

import re
from collections.abc import Sequence
from functools import lru_cache

_COMMON = "ar cs da de el en es fa fi fr he hi hu id it ja ko nl pl pt ro ru sv th tr uk vi zh"
_MORE_NAMES = {
    "de": ["deutsch"],
    "el": ["greek"],
    "en": ["englisch"],
    "es": ["español"],
    "fr": ["français"],
}
# People call their sides this. ISO 639-3 has given each to a small language.
_NO_LANGUAGES = {"src", "tgt", "trg", "ref", "hyp"}
_FILLERS = {"text", "sentence", "sentences", "segment", "string", "phrase"}
_SUBTAGS = re.compile(r"([a-z]{2,3})(?:-(?:[a-z]{2}|[a-z]{4}|[0-9]{3}))+")


def normalize(name: str) -> str:
    """`Text (EN)` gives `en`, and `en_US` gives `en-us`."""
    words = re.split(r"[\s_()\[\]-]+", name.lower())
    return "-".join(word for word in words if word and word not in _FILLERS)


@lru_cache(maxsize=256)
def synonyms(language: str | None) -> frozenset[str]:
    """Its codes and names in ISO 639, normalised. Empty if the standard does not know it."""
    from iso639 import Lang, is_language

    plain = normalize(language or "")
    plain = next((code for code, names in _MORE_NAMES.items() if plain in names), plain)
    known = [form for form in (plain, plain.title()) if is_language(form)]
    if not known or plain in _NO_LANGUAGES:
        return frozenset()
    found = Lang(known[0])
    names = [found.name.partition(" (")[0], *found.other_names(), *_MORE_NAMES.get(found.pt1, [])]
    return frozenset(map(normalize, [found.pt1, found.pt2b, found.pt3, *names])) - {""}


@lru_cache(maxsize=1)
def common_names() -> frozenset[str]:
    """Nearly every short word is the code of some language, so only these mark a header."""
    return frozenset().union(*map(synonyms, _COMMON.split()))


def exact_matches(names: Sequence[str], language: str | None) -> list[int]:
    wanted = normalize(language or "")
    return [index for index, name in enumerate(names) if wanted and normalize(name) == wanted]


def loose_matches(names: Sequence[str], language: str | None) -> list[int]:
    """The names that are a synonym or a regional form of `language`."""
    wanted = normalize(language or "")
    plain = [normalize(name) for name in names]
    bases = [match[1] if (match := _SUBTAGS.fullmatch(name)) else name for name in plain]
    accepted = synonyms(language) | {wanted}
    return [i for i, base in enumerate(bases) if base and base in accepted and plain[i] != wanted]


@lru_cache(maxsize=256)
def match_language(names: tuple[str, ...], language: str | None) -> list[int]:
    return exact_matches(names, language) or loose_matches(names, language)


def is_named(name: str, language: str | None) -> bool:
    return bool(match_language((name,), language))


def names_direction(path: str, source: str | None, target: str | None) -> bool:
    """Whether the path holds the two in this order, as `de-en`, `deu_eng` or `deen` do."""
    firsts, seconds = (synonyms(side) | {str(side).lower()} for side in (source, target))
    pattern = "(?<![a-z])(?:{})(?:[-_.2 ]|[-_ ]to[-_ ])?(?:{})(?![a-z])".format(
        "|".join(map(re.escape, firsts)), "|".join(map(re.escape, seconds))
    )
    return bool(re.search(pattern, path.lower()))
