"""Generated parallel text."""

import random

from tests.support.commands import seqtrain


def write_corpus(folder, *, train=200, valid=20, test=20, words=12, lengths=(1, 9), task="reverse"):
    """SPLIT.src and SPLIT.tgt, whose target copies, reverses or stretches the source."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(7)
    translate = {
        "copy": list,
        "reverse": lambda tokens: tokens[::-1],
        "stretch": lambda tokens: [f"t{t}" for t in tokens for _ in range(1 + (t == "w0"))],
    }[task]
    for split, count in (("train", train), ("valid", valid), ("test", test)):
        sources = [
            [f"w{rng.randrange(words)}" for _ in range(rng.randint(*lengths))] for _ in range(count)
        ]
        for side, lines in (("src", sources), ("tgt", map(translate, sources))):
            (folder / f"{split}.{side}").write_text("".join(" ".join(t) + "\n" for t in lines))
    return folder


def make_data(folder, *flags, **corpus):
    """A data directory made by `preprocess`; its text stays in `folder`."""
    write_corpus(folder, **corpus)
    splits = [w for s in ("train", "valid", "test") for w in (f"--{s}pref", folder / s)]
    seqtrain("preprocess", "-s", "src", "-t", "tgt", *splits, "--destdir", folder / "bin", *flags)
    return folder / "bin"
