import io
import math
import subprocess
import sys
from collections import Counter

import pytest
import sentencepiece

from seqtrain.config.data import SubwordSamplingOptions
from seqtrain.data import subword_sampling as sampling
from seqtrain.data.dataset import Dataset, InMemorySentences
from seqtrain.errors import InputError
from tests.support.commands import child_environment

ON = SubwordSamplingOptions(sentencepiece_enable_sampling=True)


@pytest.fixture(params=["bpe", "unigram"])
def directory(request, work, prose):
    flags = ["--spm-vocab-size", 200, "--spm-model-type", request.param]
    work.run(work.paired(*([*side, ""] for side in prose)), *flags)
    return work.open()


def sample(directory, seed=1, epoch=1, options=ON):
    dataset = directory.subset("train")
    return sampling.resampled(dataset, directory.vocabulary, options, seed, epoch)


def ids(dataset):
    return [side.gather(range(len(dataset))).tolist() for side in (dataset.source, dataset.target)]


def test_splits_differ_by_epoch_repeat_for_a_seed_and_spell_the_same(work, directory, monkeypatch):
    usual, first = directory.subset("train"), sample(directory)
    others = [usual, sample(directory, epoch=2), sample(directory, seed=2)]
    assert all(ids(other) != ids(first) for other in others)
    assert work.texts(first, directory.vocabulary) == work.pairs()
    monkeypatch.setattr(sampling, "_CHUNK_SENTENCES", 100)
    assert ids(sample(directory)) == ids(first)


@pytest.mark.slow
def test_another_process_draws_the_same(work, directory):
    code = f"""
from seqtrain.data.directory import DataDirectory, DataOptions
from seqtrain.data.subword_sampling import SubwordSamplingOptions, resampled
d = DataDirectory(DataOptions(data="{work.last}"))
pairs = resampled(d.subset("train"), d.vocabulary, {ON!r}, 1, 1)
print(pairs.target.gather(range(len(pairs))).tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", code], env=child_environment())
    assert printed.decode().strip() == str(ids(sample(directory))[1])


def test_splits_are_as_likely_as_in_sentencepiece(directory, prose):
    vocabulary, draws, alpha = directory.vocabulary, 6000, 0.3
    word = next(word for word in " ".join(prose[0]).split() if len(word) == 8)
    usual = vocabulary.source.encode(vocabulary.source_tokenizer.encode(word))
    dataset = Dataset("p", InMemorySentences([usual] * draws))
    options = SubwordSamplingOptions(sentencepiece_alpha=alpha)
    drawn = sampling.resampled(dataset, vocabulary, options, 1, 1).source
    ours = Counter(" ".join(vocabulary.source.decode(drawn[i])) for i in range(draws))
    model = vocabulary.source_tokenizer.sentencepiece_model
    encode = sentencepiece.SentencePieceProcessor(model_proto=model).encode
    flags = {"out_type": str, "enable_sampling": True, "alpha": alpha, "nbest_size": -1}
    theirs = Counter(map(" ".join, encode([word] * draws, num_threads=1, **flags)))
    assert len(theirs) > 3
    for split in ours | theirs:  # their draws cannot be seeded, so allow six standard deviations
        assert abs(ours[split] - theirs[split]) <= 6 * math.sqrt(ours[split] + theirs[split])


def test_a_word_is_split_alike_on_both_sides_of_a_pair(directory):
    source = directory.subset("train").source
    drawn = sampling.resampled(Dataset("p", source, source), directory.vocabulary, ON, 1, 1)
    sources, targets = ids(drawn)
    assert sources == targets != source.gather(range(len(source))).tolist()


def test_a_foreign_model_keeps_tags_bytes_and_the_dictionary(work, prose):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*prose[0], *prose[1], "<2> < > 2"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        character_coverage=1.0,
        user_defined_symbols=["<2de>"],
        minloglevel=2,
    )
    sources = [f"<2de> {text} 大" for text in prose[0][:20]]
    corpus = work.paired(sources, prose[1][:20])
    work.run(corpus, "--sentencepiece-model", work.write("m", model.getvalue()))
    directory = work.open()
    never_skip = SubwordSamplingOptions(sentencepiece_alpha=0)
    assert ids(sample(directory, options=never_skip)) == ids(directory.subset("train"))
    dataset = sample(directory, options=SubwordSamplingOptions(sentencepiece_alpha=0.5))
    assert [source for source, _ in work.texts(dataset, directory.vocabulary)] == sources
    assert ids(dataset)[0].count(directory.vocabulary.source.index("<2de>")) == 20


def test_sampling_needs_a_model(work):
    work.run(work.paired("a\n", "x\n"))
    with pytest.raises(InputError, match="needs the data's SentencePiece model"):
        sample(work.open())
