import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seqtrain.config.data import DataOptions
from seqtrain.config.train import ValidSubsetOptions
from seqtrain.data import indexed, layout
from seqtrain.data.dataset import InMemorySentences, JoinedSentences, TruncatedSentences
from seqtrain.data.directory import DataDirectory, _locations
from seqtrain.data.model_input import ModelInput
from seqtrain.errors import InputError
from seqtrain.text.dictionary import Dictionary
from seqtrain.text.vocabulary import Vocabulary
from tests.support.plans import task_of

SENTENCES = st.lists(
    st.lists(st.integers(3, 99), max_size=6).map(lambda ids: [*ids, 2]), max_size=6
)


def write(stem, sentences, legacy, size=100):
    flat = InMemorySentences(sentences)
    if legacy:
        indexed.write_legacy(stem, [flat.ids], flat.lengths)
    else:
        indexed.write_mmap(stem, [flat.ids], flat.lengths, size)


def listed(sentences):
    return [sentences[i].tolist() for i in range(len(sentences))]


@given(SENTENCES, st.booleans(), st.sampled_from([100, 70_000]))
def test_indexed_files_give_back_what_was_written(tmp_path, sentences, legacy, size):
    write(tmp_path / "s", sentences, legacy, size)
    assert listed(indexed.read_indexed(tmp_path / "s", size)) == sentences


@given(SENTENCES.filter(len), st.booleans(), st.sampled_from(["s.idx", "s.bin"]), st.data())
def test_a_truncated_file_is_named(tmp_path, sentences, legacy, name, data):
    write(tmp_path / "s", sentences, legacy)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(InputError) as caught:
        indexed.read_indexed(tmp_path / "s", 100)
    assert caught.value.path == tmp_path / name


@pytest.mark.parametrize("legacy", [False, True])
def test_no_damaged_byte_of_an_index_is_misread(tmp_path, legacy):
    sentences = [[5, 6, 2], [2], [7, 2]]
    write(tmp_path / "s", sentences, legacy)
    content = (tmp_path / "s.idx").read_bytes()
    for place in range(len(content)):
        for flip in (1, 0x80):
            damaged = bytearray(content)
            damaged[place] ^= flip
            (tmp_path / "s.idx").write_bytes(damaged)
            try:
                assert listed(indexed.read_indexed(tmp_path / "s", 100)) == sentences
            except InputError as error:
                assert Path(error.path).stem == "s"


def test_data_that_does_not_fit_its_dictionary_or_is_zeroed_is_refused(tmp_path):
    write(tmp_path / "s", [[50, 2]], legacy=False)
    with pytest.raises(InputError, match="holds id 50, but its dictionary has 50"):
        indexed.read_indexed(tmp_path / "s", 50)
    (tmp_path / "s.bin").write_bytes(bytes(4))
    with pytest.raises(InputError, match="lacks its end marker"):
        indexed.read_indexed(tmp_path / "s", 100)


@given(st.lists(SENTENCES, min_size=1, max_size=3).filter(any), st.integers(1, 5), st.data())
def test_views_gather_what_plain_lists_would(parts, limit, data):
    expected = [[*s[:-1][: limit - 1], 2] for part in parts for s in part]
    view = TruncatedSentences(JoinedSentences(list(map(InMemorySentences, parts))), limit)
    indices = data.draw(st.lists(st.integers(0, len(expected) - 1)))
    assert view.gather(np.array(indices)).tolist() == [t for i in indices for t in expected[i]]


@given(st.lists(st.text(min_size=1).map(lambda s: "".join(s.split())).filter(len)))
def test_any_dictionary_survives_a_checkpoint(symbols):
    dictionary = Dictionary((symbol, 1) for symbol in [*symbols, "<unk>"])
    vocabulary = Vocabulary(("a", "b"), dictionary, Dictionary())
    assert Vocabulary.from_state(vocabulary.to_state()) == vocabulary


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", " ", "a", " a ", "a b", "<unk>", " <unk> ", "\u2028", "a\t1"]),
            st.sampled_from([" 1", "\t-1.5E+00", "\t0", "", " 1 #fairseq:overwrite"]),
        ).map("".join),
        max_size=3,
    )
)
def test_any_dictionary_file_is_refused_or_survives_saving(lines):
    try:
        dictionary = Dictionary.from_text("\n".join(lines))
    except InputError as error:
        assert 1 <= error.line <= len(lines)
    else:
        assert Dictionary.from_text(dictionary.to_text()) == dictionary


@pytest.fixture
def sharded(work):
    """train, train1, valid and valid1, which hold a, b, c and d."""
    valid = [work.paired(f"{s}\n", f"{s.upper()}\n", s) for s in "cdb"]
    dictionary = work.write("dict", "".join(f"{s} 1\n" for s in "abcdABCD"))
    flags = ["--joined-dictionary", "--srcdict", dictionary, "--validpref", *valid]
    work.run(work.paired("a a a\n", "A\n", "a"), *flags)
    for file in work.last.glob("*valid2*"):
        file.rename(file.with_name(file.name.replace("valid2", "train1")))
    return work


def test_shards_are_joined_with_the_first_upsampled(sharded):
    flags = "--upsample-primary", 2, "--truncate-source", "--max-source-positions", 3
    _, task = task_of(sharded.last, *flags, "--disable-validation")
    dataset = task.training_set(1)
    assert sharded.texts(dataset, task.vocabulary) == [("a a", "A"), ("a a", "A"), ("b", "B")]
    assert dataset.locate(2) == "b.en, line 1"
    assert task.training_set(2) is dataset


def test_an_unused_validation_subset_is_refused_unless_settled(sharded):
    def subsets(listed, limit, **options):
        chosen = ValidSubsetOptions(valid_subset=listed, **options)
        return ModelInput(sharded.open(), None, limit).validation_sets(chosen)

    with pytest.raises(InputError, match="valid1 would not be used"):
        subsets("valid", 9)
    assert [len(dataset) for dataset in subsets("valid", 9, combine_valid_subsets=True)] == [2]
    assert list(map(len, subsets("valid", 9, ignore_unused_valid_subsets=True))) == [1]
    assert [dataset.name for dataset in subsets("valid,valid1", 9)] == ["valid", "valid1"]


def test_directories_take_turns_and_must_share_dictionaries(sharded):
    shutil.copytree(sharded.last, "other", ignore=shutil.ignore_patterns("train1*"))
    _, task = task_of(f"{sharded.last}:other", "--disable-validation")
    assert [len(task.training_set(epoch)) for epoch in (1, 2, 3)] == [2, 1, 2]
    sharded.write("other/dict.en.txt", "q 1\n")
    with pytest.raises(InputError, match="dictionary differs"):
        task.training_set(4)
    assert _locations("s3://b/x:gs://b/y:z") == ["s3://b/x", "gs://b/y", "z"]


def test_the_reverse_direction_and_source_only_sets(sharded):
    backwards = sharded.open(source_lang="de")
    assert sharded.texts(backwards.subset("valid"), backwards.vocabulary) == [("C", "c")]
    flags = ["--only-source", "--srcdict", "dict", "--testpref", "d"]
    sharded.run(None, *flags, into=sharded.last)
    dataset = sharded.open().subset("test")
    assert (listed(dataset.source), dataset.target) == ([[7, 2]], None)


def test_what_is_missing_is_named(sharded):
    with pytest.raises(InputError, match="subsets are: train, train1, valid, valid1"):
        sharded.open().subset("test")
    with pytest.raises(InputError, match="no data directory was given"):
        DataDirectory(DataOptions())
    with pytest.raises(InputError, match="no binarised data"):
        sharded.open(".")
    sharded.write(sharded.last / "codecs.json", '{"version": 99}')
    with pytest.raises(InputError, match="newer seqtrain"):
        _ = sharded.open().vocabulary


def test_languages_may_hold_dashes():
    names = ["train.zh-CN-pt-BR.zh-CN.idx", "train.zh-CN-pt-BR.pt-BR.idx", "dict.zh-CN.txt"]
    assert layout.language_pairs(names) == [("zh-CN", "pt-BR")]


def test_the_fingerprint_follows_the_content_not_the_format(work):
    def fingerprint(source, form):
        work.run(work.paired(source, "x\ny\n"), "--dataset-impl", form)
        return work.open(dataset_impl=form).fingerprint("train")

    (same,) = {fingerprint("a\nb\n", form) for form in ("mmap", "lazy", "raw")}
    assert fingerprint("b\na\n", "mmap") != same


def test_ids_are_translated_by_symbol_or_the_data_is_refused(work):
    work.run(work.paired("a b c\n", "x\n"))
    directory = work.open()
    other = replace(directory.vocabulary, source=Dictionary([("c", 1), ("q", 1), ("a", 1)]))
    assert ModelInput(directory, other, 9).subset("train", ("en", "de")).source[0].tolist() == [
        6,
        3,
        4,
        2,
    ]
    assert directory.subset("train").source[0].tolist() == [4, 5, 6, 2]
    with pytest.raises(InputError, match="mostly unknown"):
        ModelInput(directory, replace(other, source=other.target), 9)
