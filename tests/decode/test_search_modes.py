"""Diverse beams, constraints, glossaries, alignments and dropout in decoding."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from seqtrain import load
from seqtrain.data.batch import source_side
from seqtrain.decode.constraints import first_state
from seqtrain.decode.glossary import Glossary
from seqtrain.ops.dropout import scramble, step_key
from tests.support.commands import seqtrain
from tests.support.decoding import (
    as_input,
    lively_checkpoint,
    lively_model,
    random_lines,
    save_model,
    tagged,
    texts,
    word_vocabulary,
)

VOCABULARY = word_vocabulary()
LINES = random_lines(8)
DROPOUTS = {"dropout": 0.2, "attention_dropout": 0.2, "activation_dropout": 0.2}
SHORT = "--cpu", "--max-len-b", 9


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    file = tmp_path_factory.mktemp("modes") / "model.pt"
    return lively_checkpoint(file, VOCABULARY, **DROPOUTS, decoder_layerdrop=0.5)


def interactive(path, *flags, lines=LINES, status=0):
    words = "--path", path, *SHORT, "--buffer-size", 8, *flags
    return seqtrain("interactive", *words, stdin=as_input(lines), status=status)


def translate(path, *flags, lines=LINES, status=0):
    words = "--path", path, *SHORT, "--no-split-sentences", *flags
    return seqtrain("translate", *words, stdin=as_input(lines), status=status)


def holds(text, phrase):
    return f" {phrase} " in f" {text} "


def test_a_strong_penalty_gives_each_group_another_first_token(path):
    flags = "--beam", 4, "--nbest", 4, "--diverse-beam-groups", 4
    firsts = [
        [text.split()[0] for text in texts(interactive(path, *flags, *more, lines=LINES[:1]).out)]
        for more in (["--diverse-beam-strength", 0], ["--diverse-beam-strength", 50])
    ]
    assert [len(set(tokens)) for tokens in firsts] == [1, 4]


def test_a_high_diversity_rate_leaves_each_hypothesis_one_child(path):
    flags = "--beam", 3, "--nbest", 3, "--min-len", 9
    plain, diverse = (
        {(number, fields[1].split()[0]) for _, number, fields in tagged(out, "H")}
        for out in (interactive(path, *flags, *more).out for more in ([], ["--diversity-rate", 50]))
    )
    assert len(plain) < len(diverse) == 3 * len(LINES)


@pytest.mark.parametrize("order", ["ordered", "unordered"])
def test_every_translation_holds_its_constraints(path, order):
    lines = [f"{line}\tw7 w3\tw5" for line in LINES[:4]] + [f"{LINES[4]}\t"]
    out = interactive(path, "--constraints", order, "--nbest", 2, lines=lines).out
    for _, number, (_, text) in tagged(out, "D"):
        assert number == 4 or (holds(text, "w7 w3") and holds(text, "w5"))
        assert number == 4 or order == "unordered" or text.index("w7 w3") < text.rindex("w5")
    assert texts(out, "C") == ["w7 w3", "w5"] * 4
    assert not any(holds(text, "w7 w3") for text in texts(interactive(path).out)[:4])


def test_constraints_that_cannot_fit_are_explained(path):
    error = interactive(path, "--constraints", lines=["w1\t" + "w2 " * 12], status=4).err
    assert "sentence 1 meets its constraints" in error


PHRASES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=3), max_size=3)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(PHRASES, st.lists(st.integers(0, 3), max_size=12), st.booleans())
def test_a_finished_state_has_seen_every_phrase_and_stays_finished(phrases, tokens, ordered):
    state = first_state(phrases, ordered=ordered)
    for token in tokens:
        was_finished, state = state.is_finished, state.after(token)
        assert state.is_finished or not was_finished
    if state.is_finished:
        assert state.tokens_met == sum(map(len, phrases))
        text = "".join(map(str, tokens))
        wanted = Counter("".join(map(str, phrase)) for phrase in phrases)
        assert all(text.count(phrase) >= count for phrase, count in wanted.items())


def test_a_glossary_binds_only_the_sentences_with_its_terms(path, tmp_path):
    (glossary := tmp_path / "terms.tsv").write_text("w1 w2\tw7 w3\n\nw4\tw5\nw6\tnonsense\n")
    lines = ["w4 w1 w2", "w1 w3 w2", "", "w6"]
    plain = translate(path, lines=lines).out.splitlines()
    for flags in ([], ["--constraints", "ordered"]):
        done = translate(path, "--glossary", glossary, *flags, lines=lines)
        first, *others = done.out.splitlines()
        assert holds(first, "w7 w3") and holds(first, "w5") and not holds(plain[0], "w7 w3")
        assert others[:2] == plain[1:3]
        assert holds(others[2], "nonsense")  # The dictionary cannot spell it, so it is put in.
        assert "put back by its position in the source" in done.err
    assert first.index("w5") < first.rindex("w7 w3")
    translator = load(path, glossary=glossary, cpu=True, max_len_b=9)
    assert holds(translator.translate(lines)[0], "w7 w3")


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("A hot dog, a Dog and dogs.", ["w1", "w2"]),
        ("The US told us.", ["w3"]),
        ("cafe\u0301 e-mail", ["w4", "w5"]),
        ("我的电脑坏了", ["w6"]),
        ("कमल कमला", ["w7"]),
    ],
)
def test_terms_match_whole_words(tmp_path, sentence, expected):
    terms = ["hot dog", "dog", "US", "café", "e-mail", "电脑", "कमल"]
    rows = "".join(f"{term}\tw{n}\r\n" for n, term in enumerate(terms, 1))
    (file := tmp_path / "terms").write_text(rows, encoding="utf-8-sig")
    found = Glossary(str(file), "src", "tgt").terms_in(sentence)
    assert [term.text for term in found] == expected


def test_a_glossarys_header_gives_each_direction_its_terms(tmp_path):
    (file := tmp_path / "terms.csv").write_text("note;German;en;fr\nnew;w1;w2;w3\nold;w4;w5;\n")

    def required(source_lang, target_lang):
        found = Glossary(str(file), source_lang, target_lang).terms_in("en w2 w4 w5")
        return [term.text for term in found]

    assert required("en", "de") == ["w1", "w4"]
    assert required("de", "en") == ["w5"]
    assert required("en", "fr") == ["w3"]


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--glossary", "w1\tw2\nw3 w4\n", "line 2: expected 2 fields"),
        ("--glossary", "w1\tw2\nw1\tw3\n", "line 2: line 1 has another translation"),
        ("--glossary", "src\ttgt\nw1\t\n", "has no terms"),
        ("--glossary", "en\tde\nw1\tw2\n", "a header that names the columns src and tgt"),
        ("--replace-unk", "a b\nc\n", "line 2: expected a source word"),
    ],
)
def test_a_faulty_file_is_refused(path, tmp_path, flag, content, message):
    (tmp_path / "file").write_text(content)
    assert message in translate(path, flag, tmp_path / "file", status=2).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("translate --constraints", "needs --glossary"),
        ("translate --glossary g --diversity-rate 1", "exclude each other"),
        ("translate --print-alignment", "is for generate and interactive"),
        ("translate --diverse-beam-groups 2", "2 equal groups"),
        ("translate --retain-dropout-modules TransformerDecoder", "needs --retain-dropout"),
        ("translate --retain-dropout --retain-dropout-modules LSTM", "names LSTM"),
        ("generate data --constraints", "holds no phrases"),
        ("generate data --replace-unk", "Use --dataset-impl raw"),
        ("interactive --constraints --diverse-beam-groups 5", "exclude each other"),
    ],
)
def test_flags_that_cannot_work_are_refused(line, message):
    assert message in seqtrain(*line.split(), "--path", "none", status=2).err


def test_each_unk_becomes_the_word_that_it_is_aligned_with(path, tmp_path):
    lines, likes_unk = ["Ada Bob Cy", "w2 Di w3 Ed", "Flo Gil", "w5 w1"], ("--unkpen", -2)
    plain = interactive(path, *likes_unk, "--print-alignment", lines=lines).out
    expected = []
    for line, text, pairs in zip(lines, texts(plain), texts(plain, "A"), strict=True):
        aligned = [line.split()[int(pair.partition("-")[0])] for pair in pairs.split()]
        words = zip(text.split(), aligned, strict=True)
        expected.append(" ".join(source if word == "<unk>" else word for word, source in words))
    assert "<unk>" in texts(plain)[0] and len(set(" ".join(expected).split())) > 2
    assert texts(interactive(path, *likes_unk, "--replace-unk", lines=lines).out) == expected

    word = expected[0].split()[texts(plain)[0].split().index("<unk>")]
    (tmp_path / "pairs").write_text(f"{word} Other 0.9\n")
    flags = "--replace-unk", tmp_path / "pairs", "--no-guard"  # It has never seen these letters.
    assert "Other" in translate(path, *likes_unk, *flags, lines=lines).out

    for language, side in (("src", lines), ("tgt", expected)):
        VOCABULARY.source.save(tmp_path / f"dict.{language}.txt")
        (tmp_path / f"test.src-tgt.{language}").write_bytes(as_input(side))
    flags = "--path", path, *SHORT, *likes_unk, "--dataset-impl", "raw", "--replace-unk"
    out = seqtrain("generate", tmp_path, *flags).out
    assert (texts(out, "S"), texts(out, "T"), texts(out)) == (lines, expected, expected)
    assert "BLEU4 = 100.00" in out.splitlines()[-1]


def test_retained_dropout_is_that_of_a_training_pass(path):
    """Without LayerDrop, which serves training alone."""
    out = interactive(path, "--retain-dropout", "--seed", 4, "--nbest", 2).out
    model, key = lively_model(VOCABULARY, **DROPOUTS), scramble(step_key(4, 0))

    def side(ids, number):
        made = source_side([ids], VOCABULARY.source.pad)
        return made._replace(sentences=made.sentences + number)

    for (_, number, (_, text)), (*_, [scores]) in zip(
        tagged(out, "H"), tagged(out, "P"), strict=True
    ):
        labels = VOCABULARY.target.encode(text.split())
        source = side(VOCABULARY.source.encode(LINES[number].split()), number)
        target = side([VOCABULARY.target.eos, *labels[:-1]], number)
        hidden = model.decoder(target, model.encoder(source, key), source, key)
        bits = (
            model.logits(hidden)[0].log_softmax(-1)[range(len(labels)), labels]
            / torch.tensor(2.0).log()
        )
        assert [float(score) for score in scores.split()] == pytest.approx(bits.tolist(), abs=2e-3)


@pytest.mark.parametrize(
    ("modules", "rate"),
    [
        ("MultiheadAttention", "attention_dropout"),
        ('["TransformerEncoderLayerBase","TransformerDecoderLayer"]', "activation_dropout"),
        ("TransformerModel TransformerDecoder", "dropout"),
    ],
)
def test_only_the_named_modules_retain_their_dropout(tmp_path, modules, rate):
    def scores(rates, *flags):
        model = lively_model(VOCABULARY)
        model.options = replace(model.options, **{**dict.fromkeys(DROPOUTS, 0.0), **rates})
        file = save_model(tmp_path / "model.pt", model, VOCABULARY)
        return texts(interactive(file, *flags, lines=LINES[:2]).out, "P")

    flags = "--retain-dropout", "--retain-dropout-modules", *modules.split()
    other = "activation_dropout" if rate == "attention_dropout" else "attention_dropout"
    assert scores({rate: 0.3}, *flags) == scores({rate: 0.3, other: 0.3}, *flags) != scores({})
