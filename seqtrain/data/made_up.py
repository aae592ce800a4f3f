"""Makes up the things that a model must learn to copy, and the typos that it must see through."""

import string
from collections.abc import Sequence
from random import Random

_CONVERSIONS = ("s", "s", "s", "d", "d", "i", "u", "ld", "lu", "f", ".2f", "02d", "x", "c", "@")
_NAMED_PLACEHOLDERS = ("%({})s", "%({})d", "{{{}}}", "{{{{{}}}}}", "${{{}}}", "%{{{}}}", "${}")
_TAG_NAMES = ("b", "b", "i", "i", "u", "a", "em", "strong", "span", "code")
_DOMAINS = ("com", "org", "net", "de", "io")
_NUMBER_LENGTHS = (1, 2, 2, 3, 3, 4, 4, 4, 5, 5, 6)
# Emoji, dingbats, arrows, currency signs, and the letters of several scripts.
_BLOCKS = (
    *(range(0x1F300, 0x1F650), range(0x2600, 0x27C0), range(0x2190, 0x2200), range(0x20A0, 0x20C0)),
    *(range(0x3B1, 0x3CA), range(0x430, 0x450), range(0x627, 0x63B), range(0x915, 0x93A)),
    *(range(0x3041, 0x3097), range(0x4E00, 0xA000), range(0xAC00, 0xD7A4)),
)


def number(rng: Random) -> str:
    """A number has no separators, as each language has its own."""
    length = rng.choice(_NUMBER_LENGTHS)
    return str(rng.randrange(10 ** (length - 1), 10**length))


def name(rng: Random, words: Sequence[str]) -> str:
    """Join the start of one word to the end of another."""
    first, second = rng.choice(words), rng.choice(words)
    return first[: rng.randint(2, 5)] + second[-rng.randint(2, 5) :]


def placeholder(rng: Random, words: Sequence[str]) -> str:
    if (draw := rng.random()) < 0.35:
        return f"%{rng.choice(_CONVERSIONS)}"
    if draw < 0.45:
        return rng.choice(("{{{}}}", "%{}")).format(rng.randint(1, 3))
    return rng.choice(_NAMED_PLACEHOLDERS).format(_identifier(rng, words))


def tags(rng: Random) -> tuple[str, str]:
    tag = rng.choice(_TAG_NAMES)
    return f"<{tag}>", f"</{tag}>"


def address(rng: Random, words: Sequence[str]) -> str:
    host, other = f"{_identifier(rng, words)}.{rng.choice(_DOMAINS)}", _identifier(rng, words)
    return rng.choice((f"{other}@{host}", f"www.{host}", f"https://{host}/{other}"))


def characters(rng: Random) -> str:
    return "".join(map(chr, rng.choices(rng.choice(_BLOCKS), k=rng.choice((1, 1, 2)))))


def typo(rng: Random, word: str, letters: str) -> str:
    """Swap, drop, double or replace a letter. A new one is among `letters`."""
    at = rng.randrange(len(word) - 1)
    pair, other = word[at : at + 2], rng.choice(letters)
    changed = rng.choice((pair[::-1], pair[0], pair + pair[1], pair[0] + other))
    return word[:at] + changed + word[at + 2 :]


def _identifier(rng: Random, words: Sequence[str]) -> str:
    """Prefer real words, since a model would otherwise translate the one in {name}."""
    word = rng.choice(words)
    if not word.isascii():
        word = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 6)))
    return word if rng.random() < 0.85 else f"{word}_{_identifier(rng, words)}"
