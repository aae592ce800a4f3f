"""Runs our exports in the real CTranslate2 and the real transformers."""

import json
from dataclasses import replace

import pytest
import torch

import seqtrain as package
from seqtrain.config.data import DataOptions
from seqtrain.data.directory import DataDirectory
from tests.support.commands import TINY, seqtrain, seqtrain_process
from tests.support.corpora import make_data
from tests.support.decoding import (
    PRE_NORM,
    lively_checkpoint,
    lively_model,
    random_lines,
    save_model,
    with_other_special_ids,
    word_vocabulary,
)

LINES = [*random_lines(19), "w1 unheard t3 w2"]
LONGEST = 12
SHARED = {"share_all_embeddings": True}
LEARNED = {"encoder_learned_pos": True, "decoder_learned_pos": True}
TWO_DICTIONARIES = {"target_words": ["t0", "t1", "w3", "t2", "t3", "w0", "t4", "t5"]}
BOTH_FORMATS = {
    "pre-norm, shared": {**PRE_NORM, **SHARED},
    "pre-norm, untied": {**PRE_NORM, "activation_fn": "swish", "no_scale_embedding": True},
    "pre-norm, two dictionaries": {**PRE_NORM, **TWO_DICTIONARIES, "activation_fn": "gelu"},
    "pre-norm, learned": {**PRE_NORM, **SHARED, **LEARNED, "max_target_positions": 20},
    "pre-norm, embedding norm": {**PRE_NORM, "layernorm_embedding": True, "encoder_layers": 1},
    "post-norm, shared": {**SHARED, "decoder_attention_heads": 4, "decoder_ffn_embed_dim": 8},
    "post-norm, two dictionaries": {**TWO_DICTIONARIES, "share_decoder_input_output_embed": True},
    "post-norm, learned": {**LEARNED, "activation_fn": "gelu_fast", "max_source_positions": 16},
    "post-norm, embedding norm": {**SHARED, "layernorm_embedding": True, "activation_fn": "tanh"},
    "no positions": {**PRE_NORM, "no_token_positional_embeddings": True},
}
CTRANSLATE2_ONLY = {
    "--encoder-normalize-before": {"encoder_normalize_before": True},
    "--encoder-embed-dim": {"encoder_embed_dim": 24},
}
TRANSFORMERS_ONLY = {
    "--activation-fn relu_squared": {**PRE_NORM, "activation_fn": "relu_squared"},
    "--activation-fn linear": {"activation_fn": "linear"},
    "--encoder-layers 0": {"encoder_layers": 0},
}
NEITHER = {"--encoder-char-ngrams": {"encoder_char_ngrams": [2, 3], "char_ngram_buckets": 50}}
MODELS = {**BOTH_FORMATS, **CTRANSLATE2_ONLY, **TRANSFORMERS_ONLY, **NEITHER}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def checkpoint_of(name, folder):
    options = dict(MODELS[name])
    vocabulary = word_vocabulary(target_words=options.pop("target_words", None))
    return lively_checkpoint(folder / "model.pt", vocabulary, **options)


def export(checkpoint, kind, *flags, status=0):
    folder = checkpoint.parent / kind
    words = ["--path", checkpoint, "--format", kind, "--output", folder, *flags]
    outcome = seqtrain("export", *words, status=status)
    return outcome.err if status else folder


def our_greedy(checkpoint, lines=LINES):
    translator = package.load(
        checkpoint, cpu=True, guard=False, beam=1, max_len_b=LONGEST, unnormalized=True
    )
    return [best[0] for best in translator.nbest(lines)]


def ctranslate2_greedy(folder, lines=LINES, **settings):
    import ctranslate2
    import sentencepiece

    split, join = str.split, " ".join
    if (path := folder / "sentencepiece.model").exists():
        pieces = sentencepiece.SentencePieceProcessor(model_file=str(path))
        split, join = (lambda line: pieces.encode(line, out_type=str)), pieces.decode
    results = ctranslate2.Translator(str(folder), intra_threads=1, **settings).translate_batch(
        list(map(split, lines)), beam_size=1, max_decoding_length=LONGEST
    )
    return [join([t for t in result.hypotheses[0] if t != "<s>"]) for result in results]


def transformers_greedy(folder, lines=LINES):
    """The texts, and each one's log-probability."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, report = AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    inputs = tokenizer(lines, return_tensors="pt", padding=True)
    bos, pad, eos = tokenizer.convert_tokens_to_ids(["<s>", "<pad>", "</s>"])
    output = model.generate(**inputs, max_length=LONGEST + 2)
    with torch.no_grad():
        log_probs = model(**inputs, decoder_input_ids=output[:, :-1]).logits.log_softmax(-1)
    chosen = log_probs.gather(2, output[:, 1:, None])[..., 0] * (output[:, 1:] != pad)
    # Untrained models write <unk>, which skip_special_tokens would drop.
    rows = [[token for token in row if token not in (bos, pad, eos)] for row in output.tolist()]
    return [tokenizer.decode(row) for row in rows], chosen.sum(1).tolist()


@pytest.mark.parametrize("name", [*BOTH_FORMATS, *CTRANSLATE2_ONLY])
def test_ctranslate2_gives_our_greedy_output(name, tmp_path):
    checkpoint = checkpoint_of(name, tmp_path)
    ours = [translation.text for translation in our_greedy(checkpoint)]
    assert len(set(ours)) > 1
    assert ctranslate2_greedy(export(checkpoint, "ctranslate2")) == ours


@pytest.mark.parametrize("name", [*BOTH_FORMATS, *TRANSFORMERS_ONLY])
def test_transformers_gives_our_greedy_output_and_scores(name, tmp_path):
    checkpoint = checkpoint_of(name, tmp_path)
    ours, (texts, scores) = our_greedy(checkpoint), transformers_greedy(export(checkpoint, "hf"))
    assert texts == [translation.text for translation in ours]
    assert scores == pytest.approx([translation.score for translation in ours], abs=1e-3)


@pytest.mark.parametrize("options", [PRE_NORM, {}], ids=["pre-norm", "post-norm"])
def test_both_runtimes_follow_other_special_ids_and_fairseq_refuses_them(options, tmp_path):
    model = lively_model(word_vocabulary(), **options)
    usual = save_model(tmp_path / "usual.pt", model, model.vocabulary)
    expected = [translation.text for translation in our_greedy(usual)]
    other = with_other_special_ids(model)
    checkpoint = save_model(tmp_path / "other.pt", other, other.vocabulary)
    assert ctranslate2_greedy(export(checkpoint, "ctranslate2")) == expected
    assert transformers_greedy(export(checkpoint, "hf"))[0] == expected
    assert "special tokens" in export(checkpoint, "fairseq", status=2)


def test_transformers_forces_the_language_token(tmp_path):
    vocabulary = word_vocabulary()
    start = vocabulary.target.eos, vocabulary.target.index("w7")
    checkpoint = lively_checkpoint(tmp_path / "model.pt", replace(vocabulary, decoder_start=start))
    texts, _ = transformers_greedy(export(checkpoint, "hf"))
    assert texts == [f"w7 {translation.text}".strip() for translation in our_greedy(checkpoint)]


@pytest.mark.parametrize(
    ("kind", "flag"),
    [
        *(("ctranslate2", flag) for flag in {**TRANSFORMERS_ONLY, **NEITHER}),
        *(("hf", flag) for flag in {**CTRANSLATE2_ONLY, **NEITHER}),
    ],
)
def test_what_a_format_cannot_express_is_refused_by_name(kind, flag, tmp_path):
    assert flag in export(checkpoint_of(flag, tmp_path), kind, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


@pytest.mark.slow
def test_a_model_from_two_workers_runs_in_both_runtimes(tmp_path):
    data = make_data(tmp_path, "--spm-vocab-size", "24", task="copy", lengths=(1, 4), train=400)
    seqtrain_process(
        *("train", data, *TINY, "--arch", "transformer_small", "--share-all-embeddings", "--cpu"),
        *("--distributed-world-size", 2, "--batch-size", 32, "--max-update", 150, "--dropout", 0),
        *("--no-epoch-checkpoints", "--validate-interval", 100, "--save-interval", 100),
        *("--save-dir", tmp_path / "run"),
    )
    checkpoint, lines = tmp_path / "run/checkpoint_last.pt", random_lines(20, lengths=(1, 4))
    ours = [translation.text for translation in our_greedy(checkpoint, lines)]
    assert len(set(ours)) > 10 and "▁" not in "".join(ours)
    assert transformers_greedy(export(checkpoint, "hf"), lines)[0] == ours
    folder = export(checkpoint, "ctranslate2")
    assert ctranslate2_greedy(folder, lines) == ours

    full_size = (folder / "model.bin").stat().st_size
    export(checkpoint, "ctranslate2", "--quantization", "int8", "--overwrite")
    assert (folder / "model.bin").stat().st_size < full_size
    # Only the weights are rounded here: int8 products saturate on some processors.
    rounded = ctranslate2_greedy(folder, lines, compute_type="float32")
    assert sum(a == b for a, b in zip(rounded, ours, strict=True)) >= 17


@pytest.mark.parametrize("model", [{**PRE_NORM, **SHARED}, {}], ids=["pre-norm", "post-norm"])
def test_the_exported_tokenizer_splits_as_sentencepiece_does(model, tmp_path):
    from transformers import AutoTokenizer

    data = make_data(tmp_path, "--spm-vocab-size", "24")
    vocabulary = DataDirectory(DataOptions(data=str(data))).vocabulary
    folder = export(lively_checkpoint(tmp_path / "model.pt", vocabulary, **model), "hf")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for line in [*LINES, " w1\u00a0 ｗ2 é "]:
        ids = vocabulary.source.encode(vocabulary.source_tokenizer.encode(line))
        assert tokenizer(line).input_ids == ids
    assert tokenizer.decode(tokenizer(LINES[0]).input_ids, skip_special_tokens=True) == LINES[0]


def test_an_activation_that_fairseq_cannot_run_is_refused(tmp_path):
    checkpoint = checkpoint_of("pre-norm, untied", tmp_path)
    assert "--activation-fn swish" in export(checkpoint, "fairseq", status=2)


def test_an_export_replaces_only_an_earlier_export_and_only_if_told(tmp_path):
    checkpoint = checkpoint_of("pre-norm, shared", tmp_path)
    folder = export(checkpoint, "hf")
    assert "--overwrite" in export(checkpoint, "hf", status=2)
    export(checkpoint_of("post-norm, shared", tmp_path), "hf", "--overwrite")
    assert json.loads((folder / "config.json").read_text())["model_type"] == "marian"
    (folder / "notes.txt").write_text("mine")
    assert "notes.txt" in export(checkpoint, "hf", "--overwrite", status=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hf", "model.pt"]

    onto_itself = ["--path", checkpoint, "--format", "fairseq", "--output", checkpoint]
    assert "would replace" in seqtrain("export", *onto_itself, status=2).err
    assert "is a folder" in seqtrain("export", *onto_itself[:-1], folder, status=2).err
    onto_notes = [*onto_itself[:-1], folder / "notes.txt"]
    assert "--overwrite" in seqtrain("export", *onto_notes, status=2).err
    assert "no place for --data" in seqtrain("export", *onto_notes, "--data", folder, status=2).err
    assert (folder / "notes.txt").read_text() == "mine"
    seqtrain("export", *onto_notes, "--overwrite")
    assert "model" in torch.load(folder / "notes.txt", weights_only=False)


def test_a_folder_goes_to_a_url(tmp_path):
    import fsspec

    checkpoint, url = checkpoint_of("pre-norm, shared", tmp_path), f"memory://{tmp_path.name}/ct2"
    seqtrain("export", "--path", checkpoint, "--format", "ctranslate2", "--output", url)
    local = {path.name: path.read_bytes() for path in export(checkpoint, "ctranslate2").iterdir()}
    assert dict(fsspec.get_mapper(url)) == local
