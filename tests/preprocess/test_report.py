import re

import pytest


def test_clean_text_raises_no_alarm(work, prose):
    said = work.run(work.paired(*prose))
    assert "none found: blank, duplicate, copied, ratio, shifted, overlap" in said
    assert f"en: {sum(len(s.split()) + 1 for s in prose[0]):,} tokens" in said
    assert "--input_shapes" in (work.last / "report.txt").read_text()


def test_each_flaw_is_placed_and_removed_only_on_request(work, prose):
    sources, targets = (list(side) for side in prose)
    sources[9], targets[9] = sources[0], targets[0]
    targets[19] = sources[19]
    targets[29] = "lang " * 150
    targets[39] = " "
    sources[59] += " <pad>"
    corpus = work.paired(sources, targets)
    test = work.paired([sources[49]], ["anders"], "t")
    said = work.run(corpus, "--testpref", test)
    lines = {"duplicate": 10, "copies": 20, "ratio": 30, "blank": 40, "test set": 50, "<pad>": 60}
    for phrase, line in lines.items():
        assert re.search(rf"{phrase}.*: 1 \(c.en, line {line}\)", said)
    assert len(work.pairs()) == 400

    work.run(corpus, "--testpref", test, "--remove", "all")
    rows = (work.last / "removed.tsv").read_text("utf-8").splitlines()[1:]
    reasons = zip(
        range(9, 50, 10), ["duplicate", "copied", "ratio", "blank", "overlap"], strict=True
    )
    assert rows == [f"{why}\tc.en\t{i + 1}\t{sources[i]}\t{targets[i]}" for i, why in reasons]
    assert len(work.pairs()) == 395
    assert "lang" not in work.open().vocabulary.target


def test_a_script_with_short_sentences_is_no_extreme_ratio(work, prose):
    said = work.run(work.paired(prose[0], [text[: len(text) // 4] for text in prose[1]]))
    assert re.search("none found:.*ratio", said)


@pytest.mark.parametrize(("start", "end", "offset"), [(130, 400, 1), (110, 290, 7), (0, 400, 2)])
def test_a_shift_is_found_with_its_extent(work, prose, start, end, offset):
    sources, targets = prose
    targets = targets[:start] + targets[start + offset : end] + targets[:offset] + targets[end:]
    said = work.run(work.paired(sources, targets))
    count, first = map(int, re.search(r"alignment: (\d+) \(c.en, lines (\d+)", said).groups())
    assert first == pytest.approx(start + 1, abs=offset + 3)
    assert count == pytest.approx(end - start, abs=2 * offset + 6)


def test_accents_as_separate_characters_are_reported_unless_sentencepiece_joins_them(work):
    corpus = work.paired("a\nb\nc\n", "für\nfu\u0308r\n\u2126 \u095b\n")
    assert "separate characters: 1 (c.de, line 2)" in work.run(corpus)
    assert "separate characters" not in work.run(corpus, "--spm-vocab-size", 30)
