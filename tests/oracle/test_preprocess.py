"""Data directories and tokenizers, against the real fairseq."""

import io
import json
import random

import pytest
import sentencepiece

from seqtrain.config.data import DataOptions, TokenizerOptions
from seqtrain.data.directory import DataDirectory
from seqtrain.text.dictionary import Dictionary
from seqtrain.text.tokenizer import Tokenizer, post_process
from tests.support.commands import seqtrain
from tests.support.fairseq import fairseq_python, needs_fairseq

pytestmark = [needs_fairseq, pytest.mark.slow]

PAIR = "-s en -t de --trainpref train --validpref valid"
CASES = {
    "plain": f"{PAIR} --testpref test",
    "joined": f"{PAIR} --joined-dictionary --thresholdsrc 3 --nwordstgt 10",
    "thresholds": f"{PAIR} --thresholdsrc 2 --thresholdtgt 5 --padding-factor 1",
    "nwords": f"{PAIR} --nwordssrc 21 --nwordstgt 3 --padding-factor 16",
    "source-dictionary": f"{PAIR} --srcdict given.txt",
    "joined-from-target": f"{PAIR} --joined-dictionary --tgtdict given.txt",
    "no-training": "-s en -t de --testpref test,valid --srcdict given.txt --tgtdict given.txt",
    "only-source": f"{PAIR} --only-source",
    "only-source-joined": f"{PAIR} --only-source --joined-dictionary",
    "only-source-no-target": "-s en --only-source --trainpref train",
    "no-languages": "--only-source --trainpref train.en --validpref valid.en",
    "dict-only": f"{PAIR} --dict-only",
    "workers": f"{PAIR} --workers 2",
    "largest-16-bit": f"{PAIR} --srcdict 65499.txt --tgtdict 65500.txt",
    "lazy": f"{PAIR} --dataset-impl lazy",
    "cached": f"{PAIR} --dataset-impl cached",
    "raw": f"{PAIR} --dataset-impl raw",
}
TOKENIZERS = [
    {"bpe": "sentencepiece", "sentencepiece_model": "spm.model"},
    {"bpe": "subword_nmt", "bpe_codes": "codes"},
    {"bpe": "subword_nmt", "bpe_codes": "codes", "bpe_separator": "++", "tokenizer": "moses"},
    {"tokenizer": "moses", "moses_no_dash_splits": True, "moses_no_escape": True},
]
RAW = ['The well-known "theatre" isn\'t there, Mr. Heth & co.', "  then   the 大 end ", ""]
MARKED = {"@@ ": "a@@ b c@@", "subword_nmt": "a@@ b", "sentencepiece": "▁a b ▁c", "letter": "a b |"}

# One interpreter does it all, as importing fairseq takes longer than any case.
SCRIPT = """
import argparse, json, os, sys
from fairseq import options
from fairseq.data import Dictionary, data_utils, encoders
from fairseq_cli import preprocess

os.chdir(sys.argv[1])
cases, tokenizers, raw, marked = json.load(sys.stdin)
for name, flags in cases.items():
    words = [*flags.split(), "--destdir", f"theirs/{name}"]
    preprocess.main(options.get_preprocessing_parser().parse_args(words))

found = {"ids": {}, "tokenizers": []}
dictionary = Dictionary.load("theirs/plain/dict.en.txt")
for name, form in (("plain", None), ("lazy", None), ("cached", "cached"), ("raw", "raw")):
    data = data_utils.load_indexed_dataset(f"theirs/{name}/valid.en-de.en", dictionary, form)
    if data.supports_prefetch:
        data.prefetch(range(len(data)))
    found["ids"][name] = [data[i].tolist() for i in range(len(data))]
for flags in tokenizers:
    args = argparse.Namespace(**{"bpe": None, "tokenizer": None, **flags})
    args.source_lang = args.target_lang = "en"
    steps = [s for s in (encoders.build_tokenizer(args), encoders.build_bpe(args)) if s]
    encoded = raw
    for step in steps:
        encoded = [step.encode(line) for line in encoded]
    decoded = [" ".join(line.split()) for line in encoded]
    for step in reversed(steps):
        decoded = [step.decode(line) for line in decoded]
    found["tokenizers"].append([[line.split() for line in encoded], decoded])
found["joined"] = [data_utils.post_process(text, symbol) for symbol, text in marked.items()]
overwritten = Dictionary.load("overwriting.txt")
found["overwritten"] = [len(overwritten), overwritten.index("a"), overwritten.index("b")]
json.dump(found, open("found.json", "w"))
"""


def write_inputs(folder):
    rng = random.Random(5)
    odd = ["<unk>", "</s>", "madeupword0001", "Z", "z", "é", "大", "😀", "\uffee", "7", "#"]
    words = odd + [f"w{n}" for n in range(150)]
    weights = [1 / (rank + 5) for rank in range(len(words))]
    gaps = [" ", " ", " ", "  ", "\t", "\xa0", "\u2028", "\u3000", "\x1c"]

    def line():
        chosen = rng.choices(words, weights, k=rng.randrange(9))
        return "".join(word + rng.choice(gaps) for word in chosen) + "\n"

    files = {
        f"{split}.{language}": "".join(line() for _ in range(count))
        for split, count in (("train", 120), ("valid", 20), ("test", 10))
        for language in ("en", "de")
    }
    files["given.txt"] = "w3 1\nz 9\n大 0\n"
    files["overwriting.txt"] = "a 5\nb 3\na 1 #fairseq:overwrite\n"
    files["codes"] = "#version: 0.2\nt h\nth e</w>\nth e\nr e</w>\n"
    for size in (65499, 65500):
        files[f"{size}.txt"] = "".join(f"w{n} 1\n" for n in reversed(range(size - 4)))
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(RAW[:1]), model_writer=model, model_type="bpe", vocab_size=45
    )
    (folder / "spm.model").write_bytes(model.getvalue())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracle")
    write_inputs(folder)
    fairseq_python("-c", SCRIPT, folder, stdin=json.dumps([CASES, TOKENIZERS, RAW, MARKED]))
    return folder


@pytest.fixture
def found(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return json.loads((folder / "found.json").read_text())


def contents(folder):
    return {p.name: p.read_bytes() for p in folder.iterdir() if p.name != "preprocess.log"}


def our_additions(case, theirs):
    """The files that we write beside fairseq's."""
    flags = CASES[case]
    sides = {name.removesuffix(".idx") for name in theirs if not name.endswith((".bin", ".txt"))}
    scored = [s for s in sides if not s.startswith("train") and "--only-source" not in flags]
    reused = {"en": "--srcdict" in flags, "de": "--tgtdict" in flags}
    if "--joined-dictionary" in flags:
        reused = dict.fromkeys(reused, any(reused.values()))
    covered = [s for s in sides if s.startswith("train") and reused.get(s[-2:])]
    pair = "en-de" if "-t de" in flags else "en-None" if "-s en" in flags else "None-None"
    return {
        "report.txt",
        *(f"origins.{side.split('.')[0]}.{pair}.json" for side in sides),
        *(f"references.{side}.json" for side in scored),
        *(f"coverage.{side}.json" for side in covered),
    }


@pytest.mark.parametrize("case", CASES)
def test_the_files_are_byte_identical(folder, found, case):
    seqtrain("preprocess", *CASES[case].split(), "--destdir", f"ours/{case}")
    ours, theirs = (contents(folder / who / case) for who in ("ours", "theirs"))
    assert theirs and {name: ours.get(name) for name in theirs} == theirs
    assert ours.keys() - theirs.keys() == our_additions(case, theirs)
    for name in (name for name in ours if name.startswith("references.")):
        _, subset, _, language, _ = name.split(".")
        text = {"test1": "valid"}.get(subset, subset)
        given = (folder / f"{text}.{language}").read_bytes().decode().split("\n")[:-1]
        assert json.loads(ours[name])["references"]["lines"] == given


@pytest.mark.parametrize("case", ["plain", "lazy", "cached", "raw"])
def test_what_fairseq_wrote_is_read_as_fairseq_reads_it(found, case):
    options = DataOptions(data=f"theirs/{case}", dataset_impl="raw" if case == "raw" else None)
    source = DataDirectory(options).subset("valid").source
    assert [source[i].tolist() for i in range(len(source))] == found["ids"][case]


@pytest.mark.parametrize("case", range(len(TOKENIZERS)))
def test_tokenizers_split_and_join_alike(found, case):
    built = Tokenizer.from_options(TokenizerOptions(**TOKENIZERS[case]), "en", Tokenizer())
    tokenizer = Tokenizer.from_state(json.loads(json.dumps(built.to_state())))
    encoded, decoded = found["tokenizers"][case]
    assert [tokenizer.encode(line) for line in RAW] == encoded
    assert [tokenizer.decode(tokens) for tokens in encoded] == decoded


def test_remove_bpe_joins_alike(found):
    assert [post_process(text, symbol) for symbol, text in MARKED.items()] == found["joined"]


def test_an_overwritten_symbol_gets_fairseqs_id(found):
    ours = Dictionary.from_text(Dictionary.load("overwriting.txt").to_text())
    assert [len(ours), ours.index("a"), ours.index("b")] == found["overwritten"]
