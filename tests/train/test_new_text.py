"""Fine-tuning on text that the model's tokenizer or dictionary was not made for."""

from pathlib import Path

import pytest

from seqtrain.checkpoint.files import load_checkpoint
from tests.stored.test_version_1 import STORED
from tests.support.commands import seqtrain
from tests.train.jobs import train

RELEASED = STORED / "from_text/run/checkpoint_last.pt"
ENGLISH = ["the cat rests", "the dog runs", "a man sees a child"]
GERMAN = ["die Katze ruht", "der Hund rennt", "ein Mann sieht ein Kind"]
RUSSIAN = ["кошка спит .", "собака бежит .", "мужчина видит ребёнка ."]
TEXT = "--trainpref", "c", "--data-cache", "cache"


def fine_tune(base, *words, status=0):
    """Returns all that it printed."""
    flags = ["--lr", 0.01, "--max-tokens", 999, "--max-update", 1, "--disable-validation", "--cpu"]
    flags += ["--optimizer", "adam"]
    outcome = seqtrain(
        "train", *words, *flags, "--finetune-from-model", base, "--save-dir", "run", status=status
    )
    return outcome.out + outcome.err


def base_model(work, *flags):
    work.run(work.paired(ENGLISH, GERMAN), *flags, into="base-data")
    train("base-data", "base", "--max-update 1 --disable-validation")
    return "base/checkpoint_last.pt"


def tuned():
    return load_checkpoint("run/checkpoint_last.pt").vocabulary


@pytest.mark.parametrize(
    ("texts", "file"), [((ENGLISH, RUSSIAN), "c.de"), ((RUSSIAN, GERMAN), "c.en")]
)
def test_a_new_script_stops_with_its_file_characters_and_a_remedy_that_works(work, texts, file):
    work.paired(*texts)
    for _ in ("prepared", "from the cache"):
        said = fine_tune(RELEASED, *TEXT, status=2).partition("error: ")[2]
        assert said.startswith(f"{file}: ") and "'к'" in said and "--spm-vocab-size" in said
    assert not list(Path().glob("run/*.pt"))
    fine_tune(RELEASED, *TEXT, "--spm-vocab-size", 8000)
    assert "к" in tuned().target


def test_a_new_script_stops_in_a_data_directory_too(work):
    base = base_model(work)
    dictionaries = "--srcdict", "base-data/dict.en.txt", "--tgtdict", "base-data/dict.de.txt"
    work.run(work.paired(ENGLISH, RUSSIAN), *dictionaries)
    assert "error: c.de: 100.0%" in fine_tune(base, work.last, status=2)
    work.run("c")
    said = fine_tune(base, work.last, "--keep-vocabulary", status=2)
    assert "dict.de.txt: " in said and "'к'" in said and "drop --keep-vocabulary" in said
    assert "WARNING" not in fine_tune(base, work.last)


def test_the_report_cites_the_side_that_has_the_unknown_tokens(work):
    base_model(work)
    said = work.run(work.paired(ENGLISH, RUSSIAN), "--tgtdict", "base-data/dict.de.txt")
    assert "unknown (c.de, lines 1, 2, 3)" in said
    work.run("c", "--srcdict", "base-data/dict.en.txt", "--only-source", "--joined-dictionary")
    assert list(work.files("coverage.*")) == ["coverage.train.en-de.en.json"]


def test_a_few_new_characters_get_a_warning_and_new_words_none(work):
    base = base_model(work)
    work.paired([*ENGLISH, "these cats"], [*GERMAN, "diese Katzen ☺"])
    (warning,) = (line for line in fine_tune(base, *TEXT).splitlines() if "WARNING" in line)
    assert "c.de: 1.8% of the de text" in warning and "'☺'" in warning


def test_a_model_with_bytes_learns_a_new_script_and_passes_on_both_its_models(work):
    base = base_model(work, "--spm-vocab-size", 40, "--spm-per-language")
    work.paired(ENGLISH, RUSSIAN)
    assert "of the de tokens are single bytes" in fine_tune(base, *TEXT)
    assert tuned() == load_checkpoint(base).vocabulary
    (work.last,) = (path.parent for path in Path().glob("cache/*/dict.de.txt"))
    assert work.pairs() == list(zip(ENGLISH, RUSSIAN, strict=True))


SUBWORDS = [["--spm-vocab-size", 40], ["--bpe-codes", "codes"]]


@pytest.mark.parametrize("flags", SUBWORDS)
def test_whole_words_do_not_get_the_models_subwords(work, flags):
    work.write("codes", "t h 9\ne n</w> 8\n")
    base = base_model(work, *flags)
    work.run("c")
    assert "does not hold the subwords" in fine_tune(base, work.last)
    vocabulary = tuned()
    assert all(word in vocabulary.source for word in vocabulary.source_tokenizer.encode(ENGLISH[0]))
    assert vocabulary.target_tokenizer.decode(GERMAN[0].split()) == GERMAN[0]


@pytest.mark.parametrize("flags", SUBWORDS)
def test_text_that_was_split_beforehand_gets_them(work, flags):
    work.write("codes", "t h 9\ne n</w> 8\n")
    base = base_model(work, *flags)
    tokenizer = load_checkpoint(base).vocabulary.source_tokenizer
    split = ([" ".join(tokenizer.encode(line)) for line in text[1:]] for text in (ENGLISH, GERMAN))
    work.run(work.paired(*split))
    assert "WARNING" not in fine_tune(base, work.last)
    assert tuned().source_tokenizer == tuned().target_tokenizer == tokenizer


def test_flags_that_name_other_subwords_than_a_dictionary_holds(work):
    base = base_model(work)
    work.run("c", "--spm-vocab-size", 40)
    flag = f"--sentencepiece-model={work.last}/sentencepiece.model"
    refusal = train("base-data", "run", f"{flag} --max-update 1 --disable-validation", status=2)
    assert "the en dictionary does not hold the subwords" in refusal.err
    said = seqtrain("translate", "--path", base, "--cpu", "--max-len-b", 2, flag, stdin=b"a\n").err
    assert "the en dictionary does not hold the subwords" in said


def test_text_in_the_models_subwords_is_refused_with_a_dictionary_of_words(work):
    base = base_model(work, "--spm-vocab-size", 40)
    work.run("c", "--joined-dictionary")
    words = "--srcdict", work.last / "dict.en.txt", "--joined-dictionary"
    assert "does not hold the subwords" in fine_tune(base, *TEXT, *words, status=2)


def test_one_dictionary_may_hold_the_subwords_of_two_models(work):
    work.run(work.paired(ENGLISH, GERMAN), "--spm-vocab-size", 60, "--spm-per-language", into="d")
    own = work.open().vocabulary
    sides = (own.source_tokenizer, ENGLISH), (own.target_tokenizer, GERMAN)
    split = ([" ".join(tokenizer.encode(line)) for line in text] for tokenizer, text in sides)
    work.run(work.paired(*split), "--joined-dictionary")
    flags = """--sentencepiece-model d/en.sentencepiece.model --max-update 1 --disable-validation
        --target-sentencepiece-model d/de.sentencepiece.model"""
    assert "WARNING" not in train(work.last, "run", flags).out
    assert tuned().target_tokenizer == own.target_tokenizer != tuned().source_tokenizer
