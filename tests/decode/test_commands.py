"""generate, interactive and translate, as users run them."""

import dataclasses
import itertools
import json
import math
import re
import subprocess
import sys

import pytest
import sacrebleu

import seqtrain as package
from seqtrain.config.data import DataOptions
from seqtrain.data.directory import DataDirectory
from seqtrain.text.dictionary import Dictionary
from seqtrain.text.vocabulary import Vocabulary
from tests.support.commands import child_environment, seqtrain
from tests.support.corpora import make_data
from tests.support.decoding import (
    PRE_NORM,
    as_input,
    assert_same_lines,
    lively_checkpoint,
    random_lines,
    tagged,
    texts,
    word_vocabulary,
)

SHORT = ["--cpu", "--max-len-b", 10]


def vocabulary_of(data):
    return DataDirectory(DataOptions(data=str(data))).vocabulary


@pytest.fixture(scope="module")
def checkpoint(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.pt"
    return lively_checkpoint(path, vocabulary_of(data), max_source_positions=16)


@pytest.fixture(scope="module")
def generated(data, checkpoint):
    return seqtrain("generate", data, "--path", checkpoint, *SHORT).out


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """Data in SentencePiece pieces, and a model for it."""
    folder = tmp_path_factory.mktemp("pieces")
    data = make_data(folder, "--spm-vocab-size", "20")
    return data, lively_checkpoint(folder / "model.pt", vocabulary_of(data), **PRE_NORM)


def translate(checkpoint, lines, *flags, status=0):
    words = ["translate", "--path", checkpoint, *SHORT, "--no-guard", *flags]
    return seqtrain(*words, stdin=as_input(lines), status=status)


def text_of(data, name):
    return (data.parent / name).read_text().splitlines()


def last_bleu(output):
    """As Google's CI reads it."""
    line = [line for line in output.splitlines() if "BLEU" in line][-1]
    return float(re.match(r" (\d+\.\d+)", line.split("=")[2])[1])


def test_generate_prints_fairseqs_lines(data, generated):
    assert [kind for kind, _, _ in tagged(generated)] == list("STHDP") * 20
    assert texts(generated, "S") == text_of(data, "test.src")
    assert texts(generated, "T") == text_of(data, "test.tgt")
    for (_, _, (score, _)), (_, _, (each,)) in zip(
        *(tagged(generated, k) for k in "HP"), strict=True
    ):
        scores = [float(word) for word in each.split()]
        assert float(score) == pytest.approx(sum(scores) / len(scores), abs=1e-4)
    assert re.fullmatch(
        r"Generate test with beam=5: BLEU4 = \d+\.\d\d, (\d+\.\d/){3}\d+\.\d "
        r"\(BP=\d\.\d{3}, ratio=\d+\.\d{3}, syslen=\d+, reflen=\d+\)",
        generated.splitlines()[-1],
    )


def test_the_three_commands_and_python_agree(data, checkpoint, generated):
    lines, expected = text_of(data, "test.src"), texts(generated)
    assert len(set(expected)) > 5
    assert translate(checkpoint, lines).out.splitlines() == expected
    assert (
        package.load(checkpoint, cpu=True, guard=False, max_len_b=10).translate(iter(lines))
        == expected
    )
    words = [data, "--path", checkpoint, *SHORT, "--buffer-size", 7, "--batch-size", 3]
    out = seqtrain("interactive", *words, stdin=as_input(lines)).out
    assert [line[:2] for line in tagged(out, "SWHDP")] == [
        (k, n) for n in range(20) for k in "SWHDP"
    ]
    assert_same_lines(out, re.sub(r"(?m)^T-.*", "", generated), same_order=False)


def test_shards_add_up_and_results_go_to_a_file(data, checkpoint, generated, tmp_path):
    flags = [data, "--path", checkpoint, *SHORT, "--batch-size", 3, "--num-shards", 2]
    first = seqtrain("generate", *flags).out
    out = seqtrain("generate", *flags, "--shard-id", 1, "--results-path", tmp_path / "new").out
    second = (tmp_path / "new/generate-test.txt").read_text()
    assert not tagged(out) and out.splitlines()[-1] == second.splitlines()[-1]
    assert tagged(first) and tagged(second)
    assert_same_lines(first + second, generated, same_order=False)


def test_scoring_references_gives_the_validation_loss(data, checkpoint, tmp_path):
    out = seqtrain("generate", data, "--path", checkpoint, "--cpu", "--score-reference").out
    assert texts(out, "H") == text_of(data, "test.tgt") and last_bleu(out) == 100
    scores = [float(word) for line in texts(out, "P") for word in line.split()]
    flags = ["--valid-subset", "test", "--batch-size", 8, "--metrics-file", tmp_path / "m.jsonl"]
    seqtrain("validate", data, "--path", checkpoint, "--cpu", *flags)
    entries = map(json.loads, (tmp_path / "m.jsonl").read_text().splitlines())
    (loss,) = [entry["nll_loss"] for entry in entries if entry["kind"] == "valid"]
    assert -sum(scores) / len(scores) == pytest.approx(loss, abs=1e-3)


@pytest.mark.parametrize("precision", ["--fp16", "--bf16"])
def test_half_precision_gives_nearly_the_same_scores(data, checkpoint, precision):
    words = ["generate", data, "--path", checkpoint, "--cpu", "--score-reference"]
    full, half = (
        [float(fields[0]) for _, _, fields in tagged(seqtrain(*words, *flags).out, "H")]
        for flags in ([], [precision])
    )
    assert half != full and half == pytest.approx(full, abs=0.15)
    assert len(translate(checkpoint, random_lines(5), precision).out.splitlines()) == 5


def test_sentencepiece_data_is_detokenized_and_scored_by_sacrebleu(pieces):
    data, checkpoint = pieces
    words = ["generate", data, "--path", checkpoint, *SHORT, "--prefix-size", 10]
    out, references = seqtrain(*words).out, text_of(data, "test.tgt")
    assert "▁" in "".join(texts(out, "H")) and texts(out, "T") == references
    expected = sacrebleu.corpus_bleu(texts(out), [references]).score
    assert 10 < last_bleu(out) == pytest.approx(expected, abs=0.005)
    assert "subwords joined" in out and "tok:13a" in out
    for flag in ("--remove-bpe", "--remove-bpe=sentencepiece"):
        assert texts(seqtrain(*words, flag).out) == texts(out)
    plain = translate(checkpoint, text_of(data, "test.src")).out.splitlines()
    assert plain == texts(seqtrain(*words[:-2]).out)


def test_data_under_another_dictionary_is_remapped(data, checkpoint, generated, tmp_path):
    other = make_data(tmp_path, train=30, words=14)
    assert vocabulary_of(other).source.symbols[:16] != vocabulary_of(data).source.symbols
    flags = ["--srcdict", other / "dict.src.txt", "--tgtdict", other / "dict.tgt.txt"]
    renumbered = make_data(tmp_path / "renumbered", *flags)
    out = seqtrain("generate", renumbered, "--path", checkpoint, *SHORT).out
    assert_same_lines(out, generated)


def test_data_in_other_subwords_is_refused(pieces, checkpoint):
    assert "other subwords" in seqtrain("generate", pieces[0], "--path", checkpoint, status=2).err


def test_the_direction_follows_the_model(tmp_path):
    data = make_data(tmp_path, task="stretch")
    backwards = DataDirectory(DataOptions(data=str(data), source_lang="tgt", target_lang="src"))
    words = ["generate", data, "--path", lively_checkpoint(tmp_path / "m.pt", backwards.vocabulary)]
    assert texts(seqtrain(*words, *SHORT).out, "S") == text_of(data, "test.tgt")
    assert "tgt to src" in seqtrain(*words, "-s", "src", "-t", "tgt", status=2).err


def test_a_set_without_references_is_translated_and_not_scored(
    data, checkpoint, generated, tmp_path
):
    for path in data.iterdir():
        if not path.name.startswith("test.src-tgt.tgt"):
            (tmp_path / path.name).write_bytes(path.read_bytes())
    words = ["generate", tmp_path, "--path", checkpoint, *SHORT]
    out = seqtrain(*words).out
    assert texts(out) == texts(generated) and "BLEU" not in out and not tagged(out, "T")
    assert "needs references" in seqtrain(*words, "--prefix-size", 1, status=2).err


def test_blank_lines_stay_blank(checkpoint):
    lines = translate(checkpoint, ["w1", "", " ", "w2"]).out.split("\n")
    assert [bool(line) for line in lines] == [True, False, False, True, False]
    assert translate(checkpoint, []).out == ""


def test_a_long_line_is_named_or_cut(checkpoint, tmp_path):
    words = random_lines(1, lengths=(40, 40))[0].split()
    lines, output = ["w1", " ".join(words)], tmp_path / "out.txt"
    error = translate(checkpoint, lines, "--output", output, status=2).err
    assert "line 2" in error and "--truncate-source" in error and not list(tmp_path.iterdir())
    cut = translate(checkpoint, lines, "--truncate-source")
    assert cut.out == translate(checkpoint, ["w1", " ".join(words[:15])]).out
    assert "line 2" in cut.err and "truncated" in cut.err
    skipped = translate(checkpoint, lines, "--skip-invalid-size-inputs-valid-test")
    assert skipped.out.splitlines()[1] == "" and "line 2" in skipped.err
    translate(checkpoint, [" ".join(words[:16])], status=2)


def test_lines_come_in_input_order_and_alone(checkpoint, tmp_path):
    lines, translator = (
        random_lines(12),
        package.load(checkpoint, cpu=True, guard=False, max_len_b=10),
    )
    expected = [translator.translate([line])[0] for line in lines]
    assert translate(checkpoint, lines, "--batch-size", 3).out.splitlines() == expected
    (tmp_path / "in").write_text("\r\n".join(lines), encoding="utf-16", newline="")
    translate(checkpoint, [], "-i", tmp_path / "in", "-o", tmp_path / "out", "--buffer-size", 5)
    assert (tmp_path / "out").read_bytes() == as_input(expected)
    assert "would replace" in translate(checkpoint, [], "-o", checkpoint, status=2).err


def test_nbest_comes_as_json_lines(data, checkpoint):
    lines = ["w1 w2", "", "w3"]
    first, blank, last = map(
        json.loads, translate(checkpoint, lines, "--nbest", 3).out.splitlines()
    )
    words = ["interactive", data, "--path", checkpoint, *SHORT, "--nbest", 3]
    expected = [fields for _, _, fields in tagged(seqtrain(*words, stdin=b"w1 w2\n").out, "D")]
    assert [entry["text"] for entry in first["nbest"]] == [text for _, text in expected]
    assert first["score"] == pytest.approx(float(expected[0][0]) * math.log(2), abs=1e-4)
    assert (blank["text"], blank["score"], last["line"]) == ("", None, 3)


def test_an_endless_input_is_translated_as_it_comes(checkpoint):
    translator = package.load(checkpoint, cpu=True, beam=1, max_len_b=2)
    (first,) = next(translator.nbest(itertools.repeat("w1")))
    assert [first.text] == translator.translate(["w1"])


@pytest.mark.slow
def test_a_pipe_gets_each_answer_at_once_and_in_utf8(tmp_path):
    vocabulary = word_vocabulary(target_words=["größer", "小"])
    checkpoint = lively_checkpoint(tmp_path / "model.pt", vocabulary)
    words = ["translate", "--path", checkpoint, *SHORT, "--buffer-size", 1, "--unkpen", "inf"]
    with subprocess.Popen(
        [sys.executable, "-m", "seqtrain", *map(str, words)],
        env=child_environment(LC_ALL="C", PYTHONIOENCODING="ascii"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        process.stdin.write(b"w1 w2\n")
        process.stdin.flush()
        answer = process.stdout.readline().decode().split()
    assert answer and set(answer) <= {"größer", "小"} and process.returncode == 0


def test_unknown_words_are_embedded_from_their_spelling(tmp_path):
    def scores(**options):
        checkpoint = lively_checkpoint(tmp_path / "model.pt", word_vocabulary(), **options)
        translator = package.load(checkpoint, cpu=True, guard=False, max_len_b=3, batch_size=1)
        return {best[0].score for best in translator.nbest(["w1 cat", "w1 dog"])}

    assert len(scores()) == 1
    assert len(scores(encoder_char_ngrams=[2, 3], char_ngram_buckets=50)) == 2


@pytest.mark.parametrize("known", ["für", "fu\u0308r"])
def test_accents_are_composed_unless_the_model_knows_them_apart(tmp_path, known):
    words = Dictionary([(known, 1)])
    checkpoint = lively_checkpoint(tmp_path / "model.pt", Vocabulary(("de", "en"), words, words))
    translator = package.load(checkpoint, cpu=True, guard=False, max_len_b=3, batch_size=1)
    given, expected, unknown = translator.nbest(["fu\u0308r", known, "other"])
    assert given == expected != unknown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--nbest", 6], "--beam 5"),
        (["--sampling"], "--nbest"),
        (["--sampling-topk", 3], "need --sampling"),
        (["--min-len", 11], "--max-len-b 10"),
        (["--fp16", "--bf16"], "exclude"),
        (["--nbest", 2, "--output-format", "text"], "jsonl"),
        (["--input", "absent.txt"], "absent.txt"),
        (["--path", "absent.pt"], "absent.pt"),
        (["--output", ""], "is empty"),
        (["-s", "de"], "src to tgt"),
    ],
)
def test_bad_flags_are_refused(checkpoint, flags, message):
    assert message in translate(checkpoint, ["w1"], *flags, status=2).err


def test_running_out_of_memory_names_the_remedy(checkpoint, monkeypatch):
    search = "seqtrain.decode.generator.SequenceGenerator._search"
    monkeypatch.setattr(search, lambda *_: bytearray(2**60))  # no allowed beam needs that much
    error = translate(checkpoint, ["w1"], status=4).err
    assert "out of memory" in error and "--max-tokens" in error


def test_other_subwords_than_the_models_are_refused(pieces, tmp_path):
    own, checkpoint = pieces
    other = make_data(tmp_path, "--spm-vocab-size", "22", words=30)
    for data, status in ((own, 0), (other, 2)):
        flags = "--path", checkpoint, "--sentencepiece-model", data / "sentencepiece.model"
        said = seqtrain("translate", *flags, status=status).err
        assert ("other subwords" in said) == (data is other)


def test_an_ensemble_must_share_its_dictionaries(checkpoint, tmp_path):
    other = lively_checkpoint(tmp_path / "other.pt", word_vocabulary())
    assert "share their dictionaries" in translate(f"{checkpoint}:{other}", [], status=2).err


def test_python_callers_get_input_errors(checkpoint):
    for options in ({"baem": 2}, {"beam": "wide"}, {"beam": 0}):
        with pytest.raises(package.InputError, match=r"b[ae]+m"):
            package.load(checkpoint, **options)
    with pytest.raises(package.InputError, match="list of lines"):
        package.load(checkpoint, cpu=True).translate("w1 w2")


@pytest.mark.parametrize("command", ["translate", "interactive"])
def test_input_is_read_in_a_named_encoding(tmp_path, command):
    words = [command, "--path", tmp_path / "model.pt", *SHORT]
    dictionary = Dictionary([(word, 1) for word in ("世界", "日本", "w1", "w2")])
    vocabulary = dataclasses.replace(word_vocabulary(), source=dictionary)
    lively_checkpoint(tmp_path / "model.pt", vocabulary)

    def translations(*flags, encoding):
        out = seqtrain(*words, *flags, stdin="世界 日本\n".encode(encoding)).out
        return [
            line for line in out.splitlines() if command == "translate" or line[:2] in ("S-", "H-")
        ]

    expected = translations(encoding="utf-8")
    assert translations("--encoding", "shift_jis", encoding="shift_jis") == expected != []
    assert "--encoding" in seqtrain(*words, stdin="世界\n".encode("shift_jis"), status=2).err


def test_generate_reads_no_text_and_refuses_an_encoding(data, checkpoint):
    words = ["generate", data, "--path", checkpoint, "--encoding", "cp1252"]
    assert "--encoding" in seqtrain(*words, status=2).err
