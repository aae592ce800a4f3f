"""GPT-2's byte-level BPE, whose tokens are numbers in fairseq's BART."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer

from seqtrain.config.data import DataOptions
from seqtrain.data.directory import DataDirectory
from tests.support.commands import seqtrain
from tests.support.pretrained import invented_pairs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, pairs = tmp_path_factory.mktemp("gpt2"), invented_pairs(50)
    (folder / "c.tsv").write_text("".join(map("{}\t{}\n".format, *pairs)), "utf-8")
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator([*pairs[0], *pairs[1]], 300, show_progress=False)
    learner.save_model(str(folder))
    backwards = {piece: 299 - number for piece, number in learner.get_vocab().items()}
    (folder / "encoder.json").write_text(json.dumps(backwards))
    return folder


def preprocess(folder, output, *flags, status=0):
    text = ["-s", "en", "-t", "de", "--trainpref", folder / "c.tsv", "--destdir", output]
    return seqtrain("preprocess", *text, *flags, status=status)


@pytest.fixture(scope="module", params=["vocab.json", "encoder.json"])
def both(request, folder, tmp_path_factory):
    """Ours as a data directory stores it, and the library's own."""
    output, merges = tmp_path_factory.mktemp("data"), folder / "merges.txt"
    numbers = ["--gpt2-encoder-json", folder / "encoder.json"] * (request.param == "encoder.json")
    preprocess(folder, output, "--bpe", "gpt2", "--gpt2-vocab-bpe", merges, *numbers)
    ours = DataDirectory(DataOptions(data=str(output))).vocabulary.target_tokenizer
    return ours, ByteLevelBPETokenizer(str(folder / request.param), str(merges))


@given(text=st.text("bdkaeoöK.'7 漢😀\u0301", min_size=1).map(str.strip))
def test_any_text_gets_the_library_s_numbers_and_comes_back(both, text):
    ours, theirs = both
    assert ours.encode(text) == list(map(str, theirs.encode(text).ids))
    assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize(
    ("merges", "encoder", "message"),
    [
        ("#version: 0.2\na b\nabc d\n", "{}", "line 3: expected two earlier pieces"),
        ("#version: 0.2\n", "{}", "no merges"),
        ("a b\n", '{"ab": 1}', "does not number the pieces"),
        ("a b\n", "a 1", "does not number the pieces"),
    ],
)
def test_bad_files_are_named(merges, encoder, message, folder, tmp_path):
    (tmp_path / "m").write_text(merges)
    (tmp_path / "e").write_text(encoder)
    files = ["--gpt2-vocab-bpe", tmp_path / "m", "--gpt2-encoder-json", tmp_path / "e"]
    assert message in preprocess(folder, tmp_path / "d", "--bpe", "gpt2", *files, status=2).err
