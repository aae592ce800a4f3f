"""Validation and `generate` score against the references as they were given."""

import re
import shutil

import pytest
import sacrebleu
import sentencepiece

from seqtrain.config.data import DataOptions
from seqtrain.data.directory import DataDirectory
from seqtrain.decode.references import ReferenceTexts
from seqtrain.decode.text import Detokenizer
from seqtrain.text.tokenizer import Moses, Tokenizer
from tests.support.commands import TINY, record, seqtrain
from tests.support.decoding import lively_checkpoint, texts

SOURCES = ["are you coming", "about a million cells", "ninety minutes"]
TARGETS = ["你好，你来吗？", "约10⁶个细胞", "1½小时"]


def bleu_of(output):
    return float(re.findall(r"BLEU\|\S+ = (\d+\.\d\d)", output)[-1])


def references(work, subset="valid", *, remove_bpe=None, tokenizer=None, **options):
    directory = work.open(**options)
    vocabulary, dataset = directory.vocabulary, directory.subset(subset, combine=True)
    target = Detokenizer(vocabulary.target, tokenizer or vocabulary.target_tokenizer, remove_bpe)
    found = ReferenceTexts(dataset, target)
    return [found[number] for number in range(len(dataset))]


def test_a_tokenizer_that_rewrites_text_does_not_get_a_perfect_score(work):
    corpus = work.paired(SOURCES, TARGETS)
    sentencepiece.SentencePieceTrainer.train(  # which by default normalises to NFKC
        input="c.en,c.de", model_prefix="nfkc", model_type="char", minloglevel=2
    )
    work.run(corpus, "--validpref", corpus, "--sentencepiece-model", "nfkc.model")
    job = [*TINY, "--cpu", "--dropout", 0, "--lr", 0.01, "--batch-size", 3, "--max-update", 60]
    job += ["--validate-interval", 100, "--save-interval", 100, "--save-dir", "run"]
    log = seqtrain("train", work.last, *job, "--eval-bleu", "--tokenize", "zh").out
    generate = ["generate", work.last, "--path", "run/checkpoint_last.pt", "--cpu"]
    generate += ["--gen-subset", "valid", "--tokenize", "zh"]
    out = seqtrain(*generate).out

    assert texts(out) == ["你好,你来吗?", "约106个细胞", "11⁄2小时"]
    expected = sacrebleu.corpus_bleu(texts(out), [TARGETS], tokenize="zh").score
    assert record("run", "valid")[-1]["bleu"] == expected < 50
    assert bleu_of(out) == round(expected, 2)
    assert "references as given" in log and "references as given" in out

    for path in work.last.glob("references.*"):
        path.unlink()
    out = seqtrain(*generate).out
    assert bleu_of(out) == 100 and "references rebuilt from their ids" in out


@pytest.mark.parametrize("layout", ["mmap", "lazy", "raw"])
def test_unknown_words_stay_in_both_directions_and_in_every_shard(work, layout):
    shards = [work.paired(["a new"], ["x neu"], "v"), work.paired(["old"], ["alt"], "w")]
    work.run(work.paired(["a"], ["x"]), "--validpref", ",".join(shards), "--dataset-impl", layout)
    assert references(work, dataset_impl=layout) == ["x neu", "alt"]
    backwards = {"source_lang": "de", "target_lang": "en", "dataset_impl": layout}
    assert references(work, **backwards) == ["a new", "old"]
    assert not list(work.last.glob("references.train*"))


def test_held_out_pairs_keep_their_own_references(work, prose):
    work.run(work.paired(*prose), "--valid-size", 9, "--nwordstgt", 20)
    assert references(work) == (work.last / "valid.de").read_text().splitlines()


def test_text_that_came_split_is_joined_as_the_translations_are(work):
    valid = work.paired(["a"], ["Hal@@ lo , Neu@@ ling !"], "v")
    work.run(work.paired(["a"], ["Hal@@ lo , !"]), "--validpref", valid)
    assert references(work) == ["Hal@@ lo , Neu@@ ling !"]
    assert references(work, remove_bpe="@@ ") == ["Hallo , Neuling !"]
    moses = Tokenizer(Moses("de"))
    assert references(work, remove_bpe="@@ ", tokenizer=moses) == ["Hallo, Neuling!"]


def test_text_that_preprocess_split_is_not_detokenized_again(work):
    corpus = work.paired(["a"], ["Wie bitte ? Gut, danke."])
    work.run(corpus, "--validpref", corpus, "--tokenizer", "moses")
    assert references(work) == ["Wie bitte ? Gut, danke."]
    assert references(work, tokenizer=Tokenizer()) == ["Wie bitte ? Gut , danke ."]


def test_the_references_of_a_subset_that_was_replaced_are_not_used(work):
    train = work.paired(["a b"], ["x y"])
    work.run(train, "--validpref", work.paired(["a b"], ["y x"], "v"), into="new")
    work.run(train, "--validpref", train, into="old")
    shutil.copy("new/valid.en-de.de.bin", "old")
    assert references(work) == ["y x"]
    model = lively_checkpoint("m.pt", DataDirectory(DataOptions(data="old")).vocabulary)
    words = ["generate", "old", "--path", model, "--cpu", "--gen-subset", "valid", "--max-len-b", 2]
    assert "is not the text of valid.en-de.de" in seqtrain(*words).out

    work.write("old/references.valid.en-de.de.json", '{"version": 1, "refer')
    assert "Preprocess the text again" in seqtrain(*words, status=2).err
