"""Three invented languages, in which word N is enN, deN or frN. German has its words reversed."""

import random

from tests.support.commands import seqtrain

WORDS = 8
SIZES = {"en-de": 120, "en-fr": 30}
"""de-en reads the files of en-de."""
PAIRS = "en-de,en-fr,de-en"


def sentence(numbers, language):
    return " ".join(f"{language}{n}" for n in (numbers[::-1] if language == "de" else numbers))


def meanings(count, seed):
    rng = random.Random(seed)
    return [[rng.randrange(WORDS) for _ in range(rng.randint(1, 5))] for _ in range(count)]


def write_text(prefix, languages, numbers):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    for language in languages:
        lines = "".join(sentence(each, language) + "\n" for each in numbers)
        prefix.with_name(f"{prefix.name}.{language}").write_text(lines)


def make_fairseq_data(folder, sizes=SIZES, seed=0):
    """As fairseq's users do: each pair by itself, under one dictionary without language tokens."""
    folder.mkdir(parents=True, exist_ok=True)
    words = (f"{language}{n} 1\n" for language in ("en", "de", "fr") for n in range(WORDS))
    (folder / "dict.txt").write_text("".join(words))
    for pair, size in sizes.items():
        source, target = pair.split("-")
        words = ["-s", source, "-t", target, "--destdir", folder / "bin"]
        for split, count in (("train", size), ("valid", 6 + size // 20), ("test", 10)):
            prefix = folder / f"{split}.{pair}"
            write_text(prefix, (source, target), meanings(count, f"{seed}{split}{pair}"))
            words += [f"--{split}pref", prefix]
        seqtrain("preprocess", *words, "--joined-dictionary", "--srcdict", folder / "dict.txt")
    return folder / "bin"
