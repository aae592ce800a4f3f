import gzip
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.errors import InputError
from seqtrain.text.dictionary import PAD, UNK, Dictionary
from seqtrain.text.vectors import load_vectors
from tests.optim.runs import last, train, write_vectors
from tests.support.corpora import make_data

GLOVE = b"the 0.1 0.2 0.3 0.4\ncat 0.5 0.6 0.7 0.8\n"
THE, CAT, UNTOUCHED = [0.1, 0.2, 0.3, 0.4], [0.5, 0.6, 0.7, 0.8], [9] * 4


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("vectors") / "vectors"

    def load(content, words=("the", "cat", "dog")):
        path.write_bytes(content)
        table = np.full((4 + len(words), 4), 9, np.float32)
        return load_vectors(str(path), Dictionary((word, 1) for word in words), table), table

    return load


def rows(*vectors):
    return np.array(vectors, np.float32).tolist()


FORMS = {
    "glove": GLOVE,
    "word2vec": b"2 4\n" + GLOVE,
    "fasttext": b"2 4\n" + GLOVE.replace(b"\n", b" \n"),
    "gzip": gzip.compress(b"2 4\n" + GLOVE),
    "windows": b"\xef\xbb\xbf" + (b"2 4\n" + GLOVE).replace(b"\n", b"\r\n"),
    "utf-16": ("2 4\n" + GLOVE.decode()).encode("utf-16"),
    "tabs": GLOVE.replace(b" ", b"\t"),
    "aligned": b" 2  4\n " + GLOVE.replace(b" ", b"  "),
    "blank lines, no last line feed": b"\n" + GLOVE.replace(b"\n", b"\n\n").rstrip(),
    "exponents": GLOVE.replace(b"0.1", b"1E-01").replace(b"0.5", b"+.5"),
    "the last duplicate wins": b"cat 1 1 1 1\n" + GLOVE,
    "other words": GLOVE + b"the end 1 1 1 1\n. . . 1 1 1 1\n 1 1 1 1\n1984 1 1 1 1\n",
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_rows(load, content, caplog):
    found, table = load(content)
    assert found == 2
    assert table[4:].tolist() == rows(THE, CAT, UNTOUCHED)
    assert not caplog.records


def test_special_symbols_load_without_counting_and_padding_is_zero(load):
    found, table = load(GLOVE + b"<unk> 1 2 3 4\n<pad> 1 2 3 4\n")
    assert (found, table[UNK].tolist(), table[PAD].tolist()) == (2, [1, 2, 3, 4], [0] * 4)


@given(
    vectors=st.dictionaries(
        st.lists(st.text("aü.\xa0\x85\u2028\x0c", min_size=1), min_size=1, max_size=2).map(
            " ".join
        ),
        st.lists(
            st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=4, max_size=4
        ),
        min_size=1,
    ),
    header=st.booleans(),
)
def test_any_tokens_and_numbers_come_back(load, vectors, header):
    lines = [f"{word} {' '.join(map(repr, vector))}\n" for word, vector in vectors.items()]
    found, table = load((f"{len(lines)} 4\n" * header + "".join(lines)).encode(), list(vectors))
    assert (found, table[4:].tolist()) == (len(vectors), list(vectors.values()))


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (b"2000000 4\n" + GLOVE, "promises 2000000 vectors, but it ends after 2"),
        (
            GLOVE + b"dog 66 1 2 3 4\n",
            "line 3: the line ends in 5 numbers, not 4, so its token is taken",
        ),
    ],
)
def test_what_may_be_a_mistake_loads_with_a_warning(load, content, warning, caplog):
    assert load(content)[1][4:].tolist() == rows(THE, CAT, UNTOUCHED)
    assert warning in caplog.text


BINARY = b"2 4\nthe " + struct.pack("4f", *THE) + b"\ncat " + struct.pack("4f", *CAT) + b"\n"


@pytest.mark.parametrize(
    ("content", "line", "problem"),
    [
        (GLOVE + b"dog 1 2 3\n", 3, "expected 4 numbers, found 3"),
        (GLOVE + b"dog 1  2 3\n", 3, "expected 4 numbers, found 3"),
        (GLOVE + b"unneeded 1 2", 3, "expected 4 numbers, found 2"),
        (GLOVE + b"dog 1 nan 3 4\n", 3, "'nan' is not a finite number"),
        (GLOVE + b"unneeded 1 -inf 3 4\n", 3, "'-inf' is not a finite number"),
        (GLOVE + b"dog 1 1e39 3 4\n", 3, "'1e39' is not a finite number"),
        (GLOVE + b"dog 1 2,5 3 4\n", 3, "'2,5' is not a number"),
        (GLOVE + b"d\xf6g 1 2 3 4\n", 3, "not UTF-8"),
        (b"the 1 2 3 4 5\n", 1, "have 5 numbers, but the model's embeddings have 4"),
        (b"2 300\n" + GLOVE, 1, "have 300 numbers"),
        (GLOVE.replace(b".", b","), 1, "neither a header nor a vector"),
        (b"der 1 2 3 4\n", None, "none of this file's tokens"),
        (b"\n", None, "holds no vectors"),
        (BINARY, None, "binary word2vec"),
        (gzip.compress(BINARY), None, "binary word2vec"),
        (struct.pack("3i", 793712314, 12, 300), None, "fastText model"),
        (gzip.compress(GLOVE)[:-9], None, "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_line_cause_and_remedy(load, content, line, problem):
    with pytest.raises(InputError, match=problem) as caught:
        load(content)
    assert (caught.value.path.rpartition("/")[2], caught.value.line) == ("vectors", line)
    assert caught.value.remedy


def test_the_file_is_streamed(load):
    content = (b"x" * 1000 + b" 1 2 3 4\n") * 20_000 + GLOVE
    tracemalloc.start()
    try:
        assert load(content)[0] == 2
        assert tracemalloc.get_traced_memory()[1] < len(content) / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("header", [b"", b"2 4\n"])
def test_through_train_both_words_load_and_the_log_counts_them(tmp_path, header):
    (tmp_path / "words.dict").write_text("the 2\ncat 2\nsat 1\nw1 1\n")
    data = make_data(tmp_path, "--srcdict", tmp_path / "words.dict", train=8)
    (tmp_path / "vectors").write_bytes(header + GLOVE)
    flags = ["--encoder-embed-path", tmp_path / "vectors", "--encoder-freeze-embed"]
    log = train(data, tmp_path / "run", *flags, "--encoder-embed-dim", 4, updates=1).out
    assert "2 of 4 dictionary words got a vector (50.0%)" in log
    assert last(tmp_path / "run").model["encoder.embed_tokens.weight"][4:6].tolist() == rows(
        THE, CAT
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_frozen_table_keeps_every_bit_and_another_trains_from_its_vectors(
    data, tmp_path, precision
):
    path = tmp_path / "vectors"
    expected = torch.tensor(write_vectors(path, ["w3"])["w3"])
    flags = ["--encoder-embed-path", path, "--decoder-embed-path", path, "--encoder-freeze-embed"]
    flags += ["--weight-decay", 0.1, "--update-freq", 2, "--precision", precision]
    assert train(data, tmp_path, *flags, updates=2).out.count("1 of 12 dictionary words") == 2
    path.unlink()
    train(data, tmp_path, *flags, updates=4)
    saved = last(tmp_path)
    source, target = (
        saved.model[f"{side}.embed_tokens.weight"][saved.vocabulary.source.index("w3")]
        for side in ("encoder", "decoder")
    )
    assert torch.equal(source, expected)
    assert 0 < (target - expected).abs().max() < 0.02


def test_a_recipe_does_not_tie_the_targets_table_to_a_frozen_source_table(data, tmp_path):
    log = train(data, tmp_path, "--encoder-freeze-embed", updates=1, optimizer=[]).out
    assert "recipe" in log
    trained = set(last(tmp_path).optimizer.tensors)
    assert {name for name in trained if "embed" in name} == {"decoder.embed_tokens.weight"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--encoder-embed-path absent.vec", "absent.vec"),
        (
            "--encoder-embed-path a --decoder-embed-path b --share-all-embeddings",
            "one embedding matrix",
        ),
        ("--freeze *", "nothing to train"),
        ("--sparse-embed-side encoder", "needs --sparse-embed-grad"),
    ],
)
def test_flags_that_cannot_work_are_refused(data, tmp_path, flags, message):
    assert message in train(data, tmp_path, *flags.split(), status=2).err
