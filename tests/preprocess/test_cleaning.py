"""What `train` leaves out of its text by default, and which pairs are held out."""

import csv
import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.preprocess.shifts import find_shifts
from seqtrain.preprocess.spelling import letter_sums, plain_form
from tests.support.commands import curve, record, seqtrain
from tests.support.from_text import JOB, UNSIZED_JOB, prepare


@pytest.fixture
def pairs(prose):
    return list(zip(*prose, strict=True))


def write(work, pairs, prefix="c"):
    return work.paired([s for s, _ in pairs], [t for _, t in pairs], prefix)


def held_out(work, name="valid"):
    paths = (work.last / f"{name}.{language}" for language in ("en", "de"))
    return list(zip(*(path.read_text("utf-8").splitlines() for path in paths), strict=True))


def removed(work):
    with open(work.last / "removed.tsv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


# Leaks


def test_s69_no_copy_of_a_held_out_pair_stays_in_training(work, pairs):
    again = write(work, [(s.upper(), f"{t} !") for s, t in pairs], "again")
    flags = ["--trainpref", write(work, pairs), again, "--valid-size", 30, "--test-size", 20]
    for said in (work.run(None, *flags), prepare(work, *flags), prepare(work, *flags)):
        assert re.search(r"repeat a held-out pair: 50 \(again.en, .*removed", said)
    held = {source for name in ("valid", "test") for source, _ in held_out(work, name)}
    assert len(held) == 50 and len(work.pairs()) == 700
    assert not held & {source.lower() for source, _ in work.pairs()}
    prepare(work, *flags, "--keep", "overlap")
    assert len(work.pairs()) == 750


LEAKS = {
    "the same": lambda s, t: (s, t),
    "tokenized": lambda s, t: (
        s.replace("'", " &apos;").replace(",", " ,"),
        t.replace("ö", "@@ ö"),
    ),
    "normalised": lambda s, t: (s.replace("t", "\uff54"), unicodedata.normalize("NFD", t)),
    "in capitals": lambda s, t: (s.upper(), t.upper()),
    "reversed": lambda s, t: (t, s),
}


@pytest.mark.parametrize("subset", ["--validpref", "--testpref"])
@pytest.mark.parametrize("leak", LEAKS)
def test_s69_train_leaves_out_what_preprocess_only_reports(work, pairs, leak, subset):
    held = ("It's big, no?", "Größer?")
    flags = ["--trainpref", write(work, [*pairs[:20], LEAKS[leak](*held)])]
    flags += [subset, write(work, [held], "v")]
    assert "test set: 1 (c.en, line 21), kept" in work.run(None, *flags)
    assert len(work.pairs()) == 21
    said = prepare(work, *flags, "--disable-validation")
    assert "test set: 1 (c.en, line 21), removed, see removed.tsv; --keep overlap keeps" in said
    assert work.pairs() == pairs[:20]


def test_s69_one_side_gives_away_a_sentence_but_not_a_word(work):
    valid = [("Open", "Öffnen"), ("l e i", "l ɛi"), ("The cat sleeps on the mat.", "Sie schläft.")]
    kept = [("Open", "Offen"), ("l i j", "l ɛi"), ("Nope", "Neffnö"), ("...", "…"), ("?", "?")]
    train = write(work, [*kept, ("The cat sleeps on the mat.", "Die Katze liegt.")])
    prepare(work, "--trainpref", train, "--validpref", write(work, [*valid, ("!", "!")], "v"))
    assert work.pairs() == kept


def test_s69_a_sentence_leaks_through_another_pair_of_languages(work, prose):
    english, german = prose
    for name, lines in {
        "t.en-de.en": english[:20],
        "t.en-de.de": german[:20],
        "t.fr-de.fr": english[100:120],
        "t.fr-de.de": german[20:40],
        "v.en-de.en": english[30:31],
        "v.en-de.de": german[30:31],
    }.items():
        work.write(name, "\n".join(lines))
    flags = "--lang-pairs", "en-de,fr-de", "--trainpref", "t", "--validpref", "v"
    done = seqtrain("preprocess", *flags)
    assert "test set: 1 (t.fr-de.fr, line 11)" in done.out + done.err


def test_s69_validating_on_the_training_text_takes_a_flag(work, pairs):
    flags = ["--trainpref", write(work, pairs), "--validpref", "c"]
    refusal = seqtrain("train", *JOB, *flags, status=2).err
    assert "400 of the 400 pairs" in refusal and "--keep overlap" in refusal
    prepare(work, *flags, "--keep", "overlap")
    assert work.pairs() == work.pairs("valid") == pairs


@given(st.text(st.characters(codec="utf-8", exclude_characters="\n&")))
def test_spellings_share_a_form_and_a_sum(text):
    spellings = [text, text.casefold(), " ".join(text), unicodedata.normalize("NFKC", text)]
    assert len(set(letter_sums(spellings))) == 1
    assert plain_form(text) == plain_form(spellings[-1])


# Held-out pairs


def test_s70_held_out_pairs_come_from_the_first_corpus(work, pairs):
    real, synthetic = write(work, pairs[:80], "real"), write(work, pairs[80:], "synthetic")
    work.run(real, "--valid-size", 50)
    alone = held_out(work)
    work.run(None, "--trainpref", real, synthetic, "--valid-size", 50)
    assert held_out(work) == alone
    said = work.run(None, "--trainpref", real, synthetic, "--valid-size", 90, status=2)
    assert "real.en: 90 pairs are to be held out of the first corpus, but it has only 80" in said


@pytest.mark.parametrize("place", [0, 170, 399])
def test_s70_one_more_line_changes_at_most_one_held_out_pair(work, pairs, place):
    held = []
    for corpus in (pairs[:place] + pairs[place + 1 :], pairs, pairs[::-1]):
        work.run(write(work, corpus), "--valid-size", 50, "--test-size", 50)
        held.append([set(held_out(work, name)) for name in ("valid", "test")])
    assert all(len(old - new) <= 1 for old, new in zip(held[0], held[1], strict=True))
    assert held[1] == held[2]


def test_s70_the_reverse_direction_holds_out_the_same_pairs(work, pairs):
    texts = []
    for languages in ([], ["-s", "de", "-t", "en"]):
        work.run(write(work, pairs), "--valid-size", 50, *languages)
        texts.append(work.files("valid.en", "valid.de"))
    assert texts[0] == texts[1]


def test_s70_preprocess_holds_out_no_pair_over_the_default_limit(work, pairs):
    long = [(f"{s} " + "a " * 1100, f"{t} " + "b " * 1100) for s, t in pairs[20:60]]
    work.run(write(work, pairs[:20] + long), "--valid-size", 10)
    assert len(set(held_out(work)) & set(pairs)) == 10


@pytest.mark.parametrize(
    "limit",
    [
        "--batch-size 8 --max-source-positions 40",
        "--batch-size 8 --max-target-positions 40",
        "--input-shapes 8x40",
    ],
)
def test_s70_held_out_pairs_fit_the_job_in_subwords(work, pairs, limit):
    flags = ["--trainpref", write(work, pairs), "--valid-size", 30, "--spm-vocab-size", 100]
    seqtrain("train", *UNSIZED_JOB, *flags, *limit.split(), "--max-update", 1)
    assert [entry["nsentences"] for entry in record("checkpoints", "valid")] == [30]


def test_s70_a_resumed_run_holds_out_the_same_pairs_under_other_limits(work, pairs):
    flags = ["--trainpref", write(work, pairs), "--valid-size", 30, "--spm-vocab-size", 100]
    seqtrain("train", *UNSIZED_JOB, *flags, "--input-shapes", "8x40", "--max-update", 1)
    seqtrain("train", *JOB, *flags, "--data-cache", "elsewhere", "--max-update", 2)
    (before,), (after,) = (Path(name).glob("*/valid.en") for name in ("cache", "elsewhere"))
    assert before.read_text() == after.read_text()


# Blank and shifted pairs


def slipped(pairs, line, count=1):
    """Delete `count` sources, as in a table's column."""
    sources, targets = map(list, zip(*pairs, strict=True))
    return list(zip(sources[:line] + sources[line + count :] + [""] * count, targets, strict=True))


def test_s72_a_shifted_stretch_is_left_out(work, pairs):
    flags = ["--trainpref", write(work, slipped(pairs, 300)), "--valid-size", 20]
    assert re.search(r"alignment: \d+ .*removed", prepare(work, *flags))
    kept = work.pairs() + held_out(work)
    assert len(set(kept) - set(pairs)) <= 2 and len(kept) >= 295
    prepare(work, *flags, "--keep", "all")
    assert len(work.pairs()) == 380 and set(held_out(work)) <= set(pairs)


def test_s72_train_stops_where_most_pairs_would_go(work, pairs):
    flags = ["--trainpref", write(work, slipped(pairs, 100)), "--disable-validation"]
    refusal = seqtrain("train", *JOB, *flags, status=2).err
    assert re.search(r"of the 400 pairs .* shift of the alignment \(c.en, lines 10\d", refusal)
    assert "--remove shifted" in refusal and "--keep shifted" in refusal
    prepare(work, *flags, "--remove", "shifted")
    assert len(work.pairs()) == pytest.approx(100, abs=3)


def test_s72_blank_pairs_leave_training_and_validation(work, pairs):
    half = [(s, t if index % 2 else " ") for index, (s, t) in enumerate(pairs)]
    flags = ["--trainpref", write(work, half[:300]), "--validpref", write(work, half[300:], "v")]
    assert re.findall(r"blank pairs: (\d+) .*removed", prepare(work, *flags)) == ["150", "50"]
    assert work.pairs() == pairs[1:300:2] and len(work.pairs("valid")) == 50
    assert len(removed(work)) == 200


def test_s72_a_shifted_validation_set_stops_train(work, pairs):
    valid = write(work, slipped(pairs[200:], 10), "v")
    flags = ["--trainpref", write(work, pairs[:200]), "--validpref", valid]
    assert "pairs of valid would be left out" in seqtrain("train", *JOB, *flags, status=2).err


@pytest.mark.parametrize("side", [0, 1])
def test_s72_stray_quotation_marks_swallow_no_rows(work, pairs, side):
    rows = list(map(list, pairs))
    rows[100][side], rows[200][side] = f'"{rows[100][side]}', f'{rows[200][side]}"'
    name = work.write("c.csv", "".join(f"{s},{t}\n" for s, t in rows))
    assert "c.csv, line 101: a quoted field starts here" in work.run(name, status=2)
    work.run(name, "--quoting", "False")
    assert len(work.pairs()) == 400


def lengths(count):
    rng = np.random.RandomState(0)
    source = rng.gamma(4, 15, count) + 5
    return np.stack([source, source * rng.normal(1.1, 0.12, count)], axis=1).astype(int)


def test_s72_a_shift_by_many_lines_is_found():
    characters = lengths(3000)
    characters[1000:, 1] = np.roll(characters[1000:, 1], 130)
    shifted = find_shifts(characters, old_rules=False)
    assert shifted[:1000].sum() <= 3 and shifted[1000:].mean() > 0.98


@pytest.mark.parametrize("weights", [(1, 0), (0, 1), (1, 1)])
@pytest.mark.parametrize("count", [300, 500, 1000, 20_000])
def test_s72_a_corpus_that_is_sorted_by_length_is_not_shifted(count, weights):
    characters = lengths(count)
    in_order = characters[np.argsort(characters @ weights, kind="stable")]
    assert not find_shifts(in_order, old_rules=False).any()


def test_train_refuses_subwords_that_the_text_is_not_split_into(work, pairs):
    flags = ["--trainpref", write(work, pairs), "--disable-validation"]
    flags += ["--srcdict", work.write("d", "ba@@ 1\n")]
    assert "--bpe-codes" in seqtrain("train", *JOB, *flags, status=2).err


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@SUM(A1)", " =A1", '"=A1"', '"open'])
def test_s83_a_removed_pair_stays_text_in_a_spreadsheet(work, text):
    name = work.write("=c.tsv", f"a b\tc d\n{text}\t{text}\n{text}\ne f\tg h\n")
    work.run(name, "--remove", "copied", "malformed", "--quoting", "False")
    assert [[row[key] for key in ("file", "source", "target")] for row in removed(work)] == [
        ["'=c.tsv", f"'{text}", ""],
        ["'=c.tsv", f"'{text}", f"'{text}"],
    ]


# Runs of earlier releases


def test_an_old_run_keeps_its_header_its_order_and_its_flawed_pairs(work, pairs):
    rows = [("German words/sentences", "English words/sentences"), *pairs[:30] * 2, ("a", "")]
    name = work.write("c.de-en.tsv", "".join(f"{s}\t{t}\n" for s, t in rows))
    config = work.write("old.toml", f"config_version = 1\ntrainpref = ['{name}']\nvalid_size = 5")
    job = ["train", *JOB]
    seqtrain(*job, "--config", config, "--max-update", 4, "--save-dir", "whole")
    assert record("whole", "epoch")[0]["nsentences"] == len(rows) - 5
    seqtrain(*job, "--config", config, "--max-update", 2, "--save-dir", "split")
    payload = torch.load("split/checkpoint_last.pt")
    del payload["settings"]["old_text_rules"]
    torch.save({**payload, "version": 2}, "split/checkpoint_last.pt")
    for updates in (3, 4):
        flags = "--trainpref", name, "--valid-size", 5, "--max-update", updates
        seqtrain(*job, *flags, "--save-dir", "split")
    assert curve("split") == curve("whole")
    prepare(work, "--config", config, "--trainpref", name)  # Other text gets today's rules.
    assert len(work.pairs()) == 50
