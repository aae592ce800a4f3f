"""The real runtimes translate each direction as we do, with the tokens that the export names."""

import json
import re
from dataclasses import replace

import pytest

import seqtrain as package
from seqtrain.config.data import DataOptions
from seqtrain.data.directory import DataDirectory
from seqtrain.text.languages import MBART_PLACEMENT, Languages, TokenPlacement
from tests.interop.test_runtimes import LINES, LONGEST, export
from tests.support.commands import seqtrain
from tests.support.decoding import PRE_NORM, lively_checkpoint, word_vocabulary
from tests.support.multilingual import write_text

DIRECTIONS = ("en", "de"), ("en", "fr"), ("de", "en")
BOTH_FORMATS = {
    "before the source": TokenPlacement.from_flags("tgt", decoder=False, replacing=False),
    "one on each side": TokenPlacement.from_flags("src", decoder=True, replacing=False),
    "the decoder's first input": TokenPlacement.from_flags(None, decoder=True, replacing=True),
}
PLACEMENTS = {
    **BOTH_FORMATS,
    "in place of both markers": TokenPlacement.from_flags("src", decoder=True, replacing=True),
    "after the end marker": MBART_PLACEMENT,
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def multilingual(name, vocabulary=None):
    vocabulary = replace(vocabulary or word_vocabulary(), default_direction=("en", "de"))
    return vocabulary.with_languages(
        Languages(("de", "en", "fr"), "__{}__", PLACEMENTS[name], DIRECTIONS)
    )


def first_words(tokens):
    """Each runtime counts the length limit in its own way."""
    return [token for token in tokens if token not in ("<s>", "<pad>", "</s>")][:5]


def our_greedy(checkpoint, **options):
    translator = package.load(
        checkpoint, cpu=True, guard=False, beam=1, max_len_b=LONGEST, min_len=0, **options
    )
    found = {
        direction: [first_words(text.split()) for text in translator.translate(LINES, *direction)]
        for direction in DIRECTIONS
    }
    assert found["en", "de"] != found["en", "fr"]
    return found


def named_tokens(folder, source, target):
    content = json.loads((folder / "languages.json").read_text())
    return (
        [token.format(source=source, target=target) for token in content[place]]
        for place in ("source_prefix", "source_suffix", "target_prefix")
    )


@pytest.mark.parametrize("name", PLACEMENTS)
def test_ctranslate2_gives_our_greedy_output_with_a_tag(name, tmp_path):
    import ctranslate2

    vocabulary = multilingual(name).with_tags(["<law>"])
    checkpoint = lively_checkpoint(tmp_path / "model.pt", vocabulary, **PRE_NORM)
    folder = export(checkpoint, "ctranslate2")
    translator = ctranslate2.Translator(str(folder), intra_threads=1)
    content = json.loads((folder / "languages.json").read_text())
    (tag,) = content["tags"]
    for direction, expected in our_greedy(checkpoint, source_tag="<law>").items():
        before, after, start = named_tokens(folder, *direction)
        results = translator.translate_batch(
            [[*before, tag, *line.split(), *after] for line in LINES],
            target_prefix=[start] * len(LINES),
            suppress_sequences=[[token] for token in content["suppress"]],
            beam_size=1,
            min_decoding_length=0,
            max_decoding_length=LONGEST,
        )
        forced = len(vocabulary.in_default_direction().forced_ids)
        assert [first_words(each.hypotheses[0][forced:]) for each in results] == expected


@pytest.mark.parametrize("name", BOTH_FORMATS)
def test_transformers_gives_our_greedy_output(name, tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    checkpoint = lively_checkpoint(tmp_path / "model.pt", multilingual(name), **PRE_NORM)
    folder = export(checkpoint, "hf")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    is_forced = name == "one on each side"
    argument = "forced_bos_token_id" if is_forced else "decoder_start_token_id"
    for direction, expected in our_greedy(checkpoint).items():
        before, _, start = named_tokens(folder, *direction)
        texts = [" ".join([*before, line]) for line in LINES]
        output = model.generate(
            **tokenizer(texts, return_tensors="pt", padding=True),
            **dict(zip([argument], tokenizer.convert_tokens_to_ids(start), strict=False)),
            max_length=LONGEST,
            begin_suppress_tokens=[],
        )
        rows = map(tokenizer.convert_ids_to_tokens, output[:, 1 + is_forced :].tolist())
        found = [first_words(re.sub(r">>(\w+)<<", r"__\1__", token) for token in r) for r in rows]
        assert found == expected


def test_transformers_takes_the_token_in_raw_text_and_drops_it_from_the_output(tmp_path):
    from transformers import AutoTokenizer

    write_text(tmp_path / "t", ("en", "de", "fr"), [[1, 2], [3, 4, 5], [6]])
    text = "--trainpref", tmp_path / "t", "--lang-pairs", "en-de,en-fr", "--spm-vocab-size", 30
    seqtrain("preprocess", *text, "--destdir", tmp_path / "d")
    data = DataDirectory(DataOptions(data=str(tmp_path / "d"), source_lang="en", target_lang="fr"))
    vocabulary = multilingual("one on each side", data.vocabulary)
    checkpoint = lively_checkpoint(tmp_path / "model.pt", vocabulary)
    tokenizer = AutoTokenizer.from_pretrained(export(checkpoint, "hf"))
    pieces = ["__en__", *vocabulary.source_tokenizer.encode("en1 __fr__"), "</s>"]
    assert tokenizer(">>en<< en1 __fr__").input_ids == vocabulary.source.indices(pieces)
    ids = vocabulary.source.indices(pieces)
    assert tokenizer.decode(ids, skip_special_tokens=True) == "en1 __fr__"


@pytest.mark.parametrize(
    ("kind", "message"), [("hf", "token after the source"), ("fairseq", "language tokens")]
)
def test_places_that_a_format_lacks_are_refused(kind, message, tmp_path):
    checkpoint = lively_checkpoint(tmp_path / "model.pt", multilingual("after the end marker"))
    assert message in export(checkpoint, kind, status=2)


def test_fairseq_s_format_keeps_the_tokens_and_loads_again(tmp_path):
    vocabulary = multilingual("one on each side")
    checkpoint = lively_checkpoint(tmp_path / "model.pt", vocabulary, **PRE_NORM)
    exported = export(checkpoint, "fairseq")
    words = tmp_path / "words.txt"
    word_vocabulary().source.save(words)
    (tmp_path / "empty").mkdir()
    data = {"data": tmp_path / "empty", "fixed_dictionary": words}
    again = our_greedy(exported, **data, source_lang="en", target_lang="de")
    assert again == our_greedy(checkpoint)

    flags = "--data", tmp_path / "empty", "-s", "en", "-t", "de", "--fixed-dictionary", words
    tokens = named_tokens(export(exported, "ctranslate2", *flags), "de", "en")
    assert list(tokens) == [["__de__"], [], ["__en__"]]


def test_fairseq_s_users_learn_what_their_dictionary_lacks(tmp_path):
    vocabulary = multilingual("before the source").with_tags(["<bt>"])
    words = "--path", lively_checkpoint(tmp_path / "model.pt", vocabulary), "--format", "fairseq"
    done = seqtrain("export", *words, "--output", tmp_path / "theirs.pt")
    assert "__de__ 0\n__en__ 0\n__fr__ 0\n<bt> 0" in done.out + done.err
    assert (
        "--langs de,en,fr --lang-tok-style multilingual --encoder-langtok tgt"
        in done.out + done.err
    )
