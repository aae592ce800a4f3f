"""What the published models' files mean, where that differs from our own models."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import seqtrain as package
from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.text.model_languages import closest_names, covers
from tests.interop.test_huggingface import edit
from tests.interop.test_pretrained import ctranslate2_greedy, exported
from tests.support.commands import curve, seqtrain
from tests.support.pretrained import LONGEST, Ours, Theirs, fine_tune, invented_pairs

LINES, _ = invented_pairs(12, seed=1)
ONE_UPDATE = "--optimizer", "sgd", "--lr", 0.01, "--max-update", 1, "--log-interval", 1
NLLB = "ace_Arab ace_Latn arb_Arab arb_Latn ary_Arab"
NLLB += " nno_Latn nob_Latn pes_Arab por_Latn zho_Hans zho_Hant"


@pytest.fixture
def copy_of(pretrained, tmp_path):
    return lambda family: shutil.copytree(pretrained(family), tmp_path / family)


def beams(path, *direction, **search):
    translator = package.load(path, cpu=True, guard=False, beam=4, max_len_b=LONGEST, **search)
    return translator.translate(LINES, *direction)


@pytest.mark.parametrize(
    ("names", "code", "expected"),
    [
        ("cmn cmn_Hans cmn_Hant yue", "zh_TW", "cmn_Hant"),
        ("cmn_Hans cmn_Hant yue_Hans", "zh", "cmn_Hans"),
        ("de en", "eng", "en"),
        ("pob por", "pt_BR", "pob"),
        ("pob por", "pt", "por"),
        ("pob por", "pt-PT", "por"),
        ("fr fr_CA", "fra", "fr"),
        ("de_DE pt_XX", "pt_BR", "pt_XX"),
        (NLLB, "pt_BR", "por_Latn"),
        (NLLB, "ar", "arb_Arab"),
        (NLLB, "fa", "pes_Arab"),
        (NLLB, "no", "nob_Latn"),
        (NLLB, "zh-Hant", "zho_Hant"),
        (NLLB, "por_Cyrl", ""),
        ("de de_DE", "gsw", ""),
        ("de_DE", "de_CH", ""),
        ("zh", "yue", ""),
        ("nb", "nn", ""),
    ],
)
def test_a_code_finds_the_models_name_for_its_language(names, code, expected):
    assert closest_names(tuple(names.split()), code) == tuple(expected.split())


@pytest.mark.parametrize(
    ("name", "inside"),
    [
        ("roa", "fr"),
        ("zle", "uk"),
        ("ROMANCE", "es"),
        ("zho", "cmn"),
        ("zho", "yue"),
        ("fr+it", "it"),
    ],
)
def test_a_group_holds_its_languages(name, inside):
    assert covers(name, inside) and not covers(inside, name + "x") and not covers("zho", "ja")


def test_a_groups_language_is_translated_and_gets_no_new_pieces(copy_of, tmp_path):
    edit(
        (base := copy_of("marian")) / "tokenizer_config.json", source_lang="roa", target_lang="deu"
    )
    assert beams(base, "fr", "de") == beams(base)
    fine_tune(base, tmp_path, "fr", "de", "--max-update", 1)
    assert load_checkpoint(tmp_path / "run").settings["new_pieces_for"] == []


def test_the_log_says_which_language_is_known_and_which_is_new(pretrained, tmp_path):
    base = pretrained("m2m100")
    log = fine_tune(base, tmp_path, "eng", "gsw", *ONE_UPDATE).out
    assert "eng is the model's en" in log and "gsw is new to the model" in log
    before, after = (
        load_checkpoint(p).vocabulary.languages.names for p in (base, tmp_path / "run")
    )
    assert after == (*before, "gsw")


def test_two_varieties_never_share_a_token(pretrained):
    languages = load_checkpoint(pretrained("m2m100")).vocabulary.languages
    grown = languages.extended([("en", "pt_BR"), ("en", "por")])
    assert [grown.token(code) for code in ("por", "pt_BR")] == ["__pt__", "__pt_BR__"]


def test_a_variety_gets_its_own_token_on_request(pretrained, tmp_path):
    flags = "--related-langs", "pt_BR=pt", *ONE_UPDATE
    fine_tune(pretrained("m2m100"), tmp_path, "en", "pt_BR", *flags)
    assert "__pt_BR__" in load_checkpoint(tmp_path / "run").vocabulary.target


def test_an_unknown_code_is_answered_with_the_few_that_are_like_it(pretrained):
    words = "--path", pretrained("nllb"), "-s", "en", "-t", "due_Latn"
    error = seqtrain("translate", *words, "--cpu", status=2).err.partition("error:")[2]
    assert "deu_Latn" in error and len(error) < 300


def test_the_fairseq_export_of_an_untuned_model_leaves_the_direction_open(pretrained, tmp_path):
    words = "--path", pretrained("m2m100"), "--format", "fairseq", "--output", tmp_path / "m.pt"
    done = seqtrain("export", *words)
    assert "--lang-pairs SOURCE-TARGET " in done.out + done.err


def test_both_commands_say_that_other_directions_get_worse(pretrained, tmp_path):
    log = fine_tune(pretrained("m2m100"), tmp_path, "en", "de", *ONE_UPDATE).out
    assert "other directions are not trained" in log
    (tmp_path / "in").write_text(LINES[0])
    words = "translate", "--path", tmp_path / "run", "-i", tmp_path / "in", "--max-len-b", 3
    assert "left out en to fr" in seqtrain(*words, "-t", "fr").err
    assert "left out" not in seqtrain(*words, "-t", "deu").err


def test_marians_pad_takes_no_part_in_beams_or_loss(pretrained, copy_of, tmp_path):
    """Lowering all real logits leaves the model the same, and makes <pad> by far the likeliest."""
    weights = safetensors.torch.load_file((lowered := copy_of("marian")) / "model.safetensors")
    weights["final_logits_bias"][0, :-1] -= 30
    safetensors.torch.save_file(weights, lowered / "model.safetensors")
    assert beams(lowered) == beams(pretrained("marian"))
    for name, base in (("a", lowered), ("b", pretrained("marian"))):
        smoothing = "--criterion", "label_smoothed_cross_entropy", "--label-smoothing", 0.1
        fine_tune(base, tmp_path / name, "en", "de", *ONE_UPDATE, *smoothing)
    assert curve(tmp_path / "a/run") == pytest.approx(curve(tmp_path / "b/run"), abs=1e-4)
    generation = json.loads(
        (exported(lowered, tmp_path / "hf") / "generation_config.json").read_text()
    )
    assert generation["renormalize_logits"]


def test_ctranslate2s_own_converter_takes_a_grown_marian(pretrained, tmp_path):
    from ctranslate2.converters import TransformersConverter

    sources, targets = invented_pairs(24, 2)
    pairs = sources, [line.replace("a", "ж") for line in targets]
    flags = "--grow-vocabulary", "--optimizer", "adam", "--lr", 0.01, "--max-update", 3
    fine_tune(pretrained("marian"), tmp_path, "en", "de", *flags, pairs=pairs)
    folder = exported(tmp_path / "run", tmp_path / "hf")
    TransformersConverter(str(folder)).convert(str(tmp_path / "ct2"))
    shutil.copy(folder / "source.spm", tmp_path / "ct2/sentencepiece.model")
    assert ctranslate2_greedy(tmp_path / "ct2", "en", "de", LINES) == Ours(tmp_path / "run").greedy(
        LINES
    )


def test_small100_puts_the_targets_token_before_the_source(pretrained, copy_of):
    ((base := copy_of("m2m100")) / "tokenization_small100.py").write_text("raise SystemExit")
    ours, theirs = Ours(base, "en", "de"), Theirs(pretrained("m2m100"), "de", "en")
    assert ours.source_ids(LINES[0]) == theirs.source_ids(LINES[0])
    assert ours.vocabulary.decoder_start == (theirs.tokenizer.eos_token_id,)
    assert beams(base, None, "de") == beams(base, "fr", "de") != beams(base, "fr", "es")


def test_suppressed_tokens_and_bad_words_are_never_written(pretrained, copy_of, tmp_path):
    base, before = copy_of("marian"), Ours(pretrained("marian"))
    written = before.vocabulary.target_tokenizer.encode(" ".join(before.greedy(LINES)))
    first, second = before.vocabulary.target.indices(sorted({*written}, key=written.count)[-2:])
    edit(base / "generation_config.json", suppress_tokens=[first], bad_words_ids=[[second]])
    expected = Theirs(base).greedy(LINES)
    assert Ours(base).greedy(LINES) == expected != before.greedy(LINES)
    assert Theirs(exported(base, tmp_path / "hf")).greedy(LINES) == expected


def test_the_repetition_penalty_scores_as_in_transformers_beam_search(copy_of):
    from transformers import RepetitionPenaltyLogitsProcessor

    edit((base := copy_of("mt5")) / "generation_config.json", repetition_penalty=1.2)
    search = {"beam": 2, "max_len_b": 30, "unnormalized": True, "guard": False}
    pipeline, model = (
        package.load(base, cpu=True, **search)._ensemble.pipeline(),
        Theirs(base).model,
    )
    penalise, repeats = RepetitionPenaltyLogitsProcessor(1.2), 0
    sources = [pipeline.reader.read(line, n, "") for n, line in enumerate(LINES)]
    for source, (best,) in pipeline.generator.decode_each(sources):
        ids = torch.tensor([list(best.tokens)])
        log_probs = model(torch.tensor([source.ids]), labels=ids).logits.detach().log_softmax(-1)
        steps = (penalise(ids[:, :n], log_probs[:, n])[0, token] for n, token in enumerate(ids[0]))
        assert best.score == pytest.approx(sum(steps).item(), abs=1e-3)
        repeats += len(best.tokens) - len(set(best.tokens))
    assert repeats
