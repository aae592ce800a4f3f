"""Decoding beside the real fairseq, with its models here and with ours there."""

import re

import pytest

from tests.support.commands import TINY, seqtrain
from tests.support.corpora import make_data
from tests.support.decoding import assert_same_lines, tagged, texts
from tests.support.fairseq import fairseq_commands, needs_fairseq

pytestmark = [needs_fairseq, pytest.mark.slow]

PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"
TRAINED_BY_FAIRSEQ = {
    "post": "--decoder-layers 2",
    "pre": f"{PRE_NORM} --share-all-embeddings --activation-fn gelu",
    "odd": "--decoder-embed-dim 24 --decoder-attention-heads 3 --encoder-learned-pos "
    "--decoder-learned-pos --layernorm-embedding --decoder-normalize-before --no-scale-embedding "
    "--share-decoder-input-output-embed --max-target-positions 12",
}
TRAINED_HERE = {
    "our-post": "--encoder-layers 2 --decoder-learned-pos --layernorm-embedding",
    "our-small": "--arch transformer_small --share-all-embeddings",
}
TRAINING = "--cpu --batch-size 32 --max-update 40 --dropout 0 --no-epoch-checkpoints "
TRAINING += "--disable-validation --save-interval 100 --num-workers 0 --lr 0.006"
# Command, models, flags. On torch 2, fairseq's post-norm encoder needs the override.
CASES = [
    "generate post --nbest 5",
    "generate post --beam 1 --batch-size 1",
    "generate post --beam 4 --lenpen 0.6 --remove-bpe --batch-size 7",
    "generate post --max-len-a 0.5 --max-len-b 1 --max-tokens 60 --nbest 2",
    "generate post --score-reference",
    "generate pre --beam 12 --nbest 12 --unnormalized --batch-size 3",
    "generate pre --min-len 5 --unkpen -3 --temperature 1.7 --nbest 3",
    "generate pre --prefix-size 2 --gen-subset valid --scoring sacrebleu --remove-bpe",
    "generate pre --batch-size 4 --tokenizer moses -s src -t tgt",
    "generate pre --sampling --sampling-topk 1 --beam 2 --nbest 2",
    "generate odd --lenpen 3 --nbest 5 --max-len-b 200",
    "generate post:pre:odd --beam 3 --nbest 3 --temperature 0.8",
    "generate post:pre --score-reference --batch-size 5",
    "generate our-post --nbest 5",
    "generate our-small --beam 4 --lenpen 0.6 --batch-size 6",
    "interactive post --buffer-size 4 --batch-size 2 --nbest 2 --remove-bpe",
    "interactive pre --bpe subword_nmt --bpe-codes {folder}/codes --tokenizer moses -s src -t tgt",
    "interactive pre --bpe sentencepiece --sentencepiece-model {folder}/bin/sentencepiece.model",
    "generate pre --beam 4 --nbest 4 --diverse-beam-groups 2",
    "generate post:odd --beam 6 --nbest 6 --diverse-beam-groups 3 --diverse-beam-strength 2",
    "generate post --beam 3 --nbest 3 --diversity-rate 0.7",
    "generate post --print-alignment --nbest 3 --batch-size 6",
    "generate pre:odd --print-alignment soft --beam 2 --nbest 2 --batch-size 1",
    "generate post --score-reference --print-alignment",
    "interactive post --print-alignment --nbest 2 --buffer-size 5 --batch-size 2",
    "interactive post --constraints --nbest 5 --max-len-b 60 --buffer-size 5 --batch-size 3",
    "interactive pre --constraints unordered --beam 8 --nbest 8 --max-len-b 60",
    "generate our-post --model-overrides "
    "{{'encoder_layers_to_keep':'1','decoder_layers_to_keep':'0'}}",
]
LINES = "w2 w3 w4\nw5\n\nw2 nonsense, w7 w8 w9\nw10 w11 w1@@ w0\n"
# Phrases that repeat, start alike or are unknown, and a line without any. No search may reach the
# length limit, where fairseq loses hypotheses or crashes.
WITH_PHRASES = """w2 w3 w4\tw7 w8
w5\tw9\tw2 w3
w5 w3\tw2 w3\tw2 w4\tw2
w3 w3 w5
w2 w9 w4\tw4 w4\tw9\tw9
"""


def write_data(folder):
    """Reversed words, of which one is an unfinished subword and one is outside the dictionary."""
    make_data(folder, "--spm-vocab-size", "20")
    for path in [*folder.glob("*.src"), *folder.glob("*.tgt")]:
        path.write_text(path.read_text().replace("w1 ", "w1@@ "))
    splits = [w for s in ("train", "valid", "test") for w in (f"--{s}pref", folder / s)]
    flags = ["--joined-dictionary", "--nwordssrc", 15, "--destdir", folder / "data"]
    seqtrain("preprocess", "-s", "src", "-t", "tgt", *splits, *flags)
    (folder / "lines").write_text(LINES)
    (folder / "phrases").write_text(WITH_PHRASES)
    (folder / "codes").write_text(
        "#version: 0.2\nw 1\n" + "".join(f"w {n}</w>\n" for n in range(10))
    )


def training(folder, name, flags):
    return [
        "train",
        folder / "data",
        *TINY,
        *f"{TRAINING} {flags}".split(),
        "--save-dir",
        folder / name,
    ]


def decoding(folder, case, file_name):
    command, models, *flags = (word.format(folder=folder) for word in case.split())
    paths = [
        folder / model / (file_name if model in TRAINED_HERE else "checkpoint_last.pt")
        for model in models.split(":")
    ]
    if command == "interactive":
        flags += ["--input", folder / ("phrases" if "--constraints" in flags else "lines")]
    if models not in TRAINED_HERE:
        flags += ["--model-overrides", "{'checkpoint_activations': True}"]
    common = ["--cpu", "--num-workers", 0, "--max-len-b", 15, "--path", ":".join(map(str, paths))]
    return [command, folder / "data", *common, *flags]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the models, and in N.out what fairseq printed for case N."""
    folder = tmp_path_factory.mktemp("decoding")
    write_data(folder)
    for name, flags in TRAINED_HERE.items():
        seqtrain(*training(folder, name, flags))
        paths = ["--path", folder / name / "checkpoint_last.pt", "--output", folder / name / "f.pt"]
        seqtrain("export", "--format", "fairseq", *paths)
    jobs = [[folder / f"{n}.log", *training(folder, n, f)] for n, f in TRAINED_BY_FAIRSEQ.items()]
    jobs += [[folder / f"{n}.out", *decoding(folder, case, "f.pt")] for n, case in enumerate(CASES)]
    fairseq_commands(jobs)
    return folder


def numbers_in(alignment):
    """The positions of a hard one, or the weights of a soft one."""
    return [float(number) for number in re.findall(r"[\d.]+(?:e-\d+)?", alignment)]


@pytest.mark.parametrize("case", CASES)
def test_the_same_lines_as_fairseq(folder, case):
    ours = seqtrain(*decoding(folder, case, "checkpoint_last.pt")).out
    theirs = (folder / f"{CASES.index(case)}.out").read_text()
    assert_same_lines(ours, theirs)
    assert texts(ours, "C") == texts(theirs, "C")
    assert bool(texts(theirs, "A")) == ("--print-alignment" in case)
    for found, expected in zip(texts(ours, "A"), texts(theirs, "A"), strict=True):
        assert numbers_in(found) == pytest.approx(numbers_in(expected), abs=1e-4)
    if case.startswith("generate"):
        assert len(set(texts(theirs))) > 3
        last_lines = [output.splitlines()[-1] for output in (ours, theirs)]
        if "sacrebleu" in case:  # there fairseq's <<unk>> partly matches <unk>, and ours never does
            last_lines = [re.sub(r"[0-9]+", "0", line) for line in last_lines]
        assert last_lines[0] == last_lines[1]
    else:
        assert [fields[1] for _, _, fields in tagged(ours, "W")] == ["seconds"] * 5


@pytest.mark.parametrize("batch_size", [1, 3, 16])
def test_the_same_hypotheses_at_any_batch_size(folder, batch_size):
    ours = seqtrain(*decoding(folder, CASES[0], ""), "--batch-size", batch_size).out
    assert_same_lines(ours, (folder / "0.out").read_text(), same_order=False)


def test_a_fairseq_checkpoint_translates_and_exports_given_its_data(folder):
    path, data = ["--path", folder / "post/checkpoint_last.pt"], folder / "data"
    flags = [*path, "--cpu", "--max-len-b", 15, "--beam", 1, "--input", folder / "test.src"]
    assert "data directory" in seqtrain("translate", *flags, status=2).err
    expected = texts((folder / "1.out").read_text())
    assert seqtrain("translate", data, *flags, "--no-guard").out.splitlines() == expected

    import ctranslate2

    seqtrain("export", *path, "--data", data, "--format", "ctranslate2", "-o", folder / "ct2")
    sources = [line.split() for line in (folder / "test.src").read_text().splitlines()]
    translator = ctranslate2.Translator(str(folder / "ct2"), intra_threads=1)
    results = translator.translate_batch(sources, beam_size=1, max_decoding_length=15)
    assert [" ".join(result.hypotheses[0]) for result in results] == expected
