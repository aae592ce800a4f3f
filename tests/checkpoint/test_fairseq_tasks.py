"""A checkpoint from fairseq is decoded with its task's tokens, or refused."""

from pathlib import Path
from statistics import fmean

import pytest
import torch

from seqtrain.checkpoint.files import load_checkpoint
from tests.checkpoint.tiny import tiny_checkpoint
from tests.interop.test_fairseq_files import fairseq_payload
from tests.support.commands import seqtrain
from tests.support.decoding import tagged
from tests.support.multilingual import PAIRS, make_fairseq_data

MULTILINGUAL = {"task": "translation_multi_simple_epoch", "lang_pairs": PAIRS}
TOKENS = "__de__ __en__ __fr__"


@pytest.fixture(scope="module")
def languages(tmp_path_factory):
    return make_fairseq_data(tmp_path_factory.mktemp("languages"), {"en-de": 5, "en-fr": 5})


@pytest.fixture
def save(work, languages):
    """Writes a model with rows for `added` after the data's. Gives the words that load it."""

    def save(added="", **settings):
        words = " ".join((languages / "dict.en.txt").read_text().split()[::2])
        checkpoint = tiny_checkpoint(words=f"{words} {added}")
        torch.save(fairseq_payload(checkpoint, **settings), "model.pt")
        return languages, "--path", "model.pt", "-s", "en", "-t", "fr"

    return save


def decoded(*words, status=0):
    return seqtrain("generate", *words, "--cpu", "--beam", 1, "--max-len-b", 2, status=status)


def first_tokens(*words):
    """Of the sources, and of the hypotheses."""
    lines = decoded(*words, "--keep-inference-langtok").out.splitlines()
    return tuple(
        {line.split("\t")[-1].partition(" ")[0] for line in lines if line.startswith(tag)}
        for tag in ("S-", "H-")
    )


@pytest.mark.parametrize(
    "settings",
    [{"encoder_langtok": "src", "decoder_langtok": True}, {"langtoks": {"main": ("src", "tgt")}}],
)
def test_the_tokens_come_from_the_checkpoint_with_no_flag(save, settings):
    assert first_tokens(*save(TOKENS, **MULTILINGUAL, **settings)) == ({"__en__"}, {"__fr__"})


def test_a_hypothesis_s_score_is_the_mean_of_its_p_line_with_the_language_token(save):
    lines = tagged(decoded(*save(TOKENS, **MULTILINGUAL, decoder_langtok=True)).out, "HP")
    for (_, _, (score, _)), (_, _, (scores,)) in zip(lines[::2], lines[1::2], strict=True):
        assert float(score) == pytest.approx(fmean(map(float, scores.split())), abs=1e-4)
    assert len(lines) == 20


def test_a_list_of_languages_that_has_moved_is_asked_for(save):
    words = save(f"{TOKENS} __ja__", **MULTILINGUAL, encoder_langtok="tgt", lang_dict="gone.txt")
    assert "listed in gone.txt, which is not here" in decoded(*words, status=2).err
    Path("langs.txt").write_text("de\nen\nfr\n")
    assert "the tokens of 3 languages" in decoded(*words, "--lang-dict", "langs.txt", status=2).err
    Path("langs.txt").write_text("de\nen\nfr\nja\n")
    assert first_tokens(*words, "--lang-dict", "langs.txt")[0] == {"__fr__"}


def test_symbols_of_extra_data_need_the_whole_dictionary(save, languages):
    added = f"{TOKENS} __de_dae__ __en_dae__ __fr_dae__ <mask>"
    words = save(added, **MULTILINGUAL, encoder_langtok="tgt", langtoks_specs=["main", "dae"])
    assert "--langtoks-specs, which seqtrain lacks" in decoded(*words, status=2).err
    lines = "".join(f"{symbol} 1\n" for symbol in added.split())
    Path("whole.txt").write_text((languages / "dict.en.txt").read_text() + lines)
    assert first_tokens(*words, "--fixed-dictionary", "whole.txt")[0] == {"__fr__"}


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ({**MULTILINGUAL, "langtoks": {"main": ("src.mined", "tgt")}}, "", "has --langtoks"),
        (MULTILINGUAL, "--encoder-langtok tgt", "trained without --encoder-langtok"),
        (MULTILINGUAL, "--lang-tok-style mbart", "with --lang-tok-style multilingual"),
        ({"task": "translation"}, "--decoder-langtok", "trained without language tokens"),
    ],
)
def test_other_tokens_than_the_model_s_are_refused(save, settings, flags, message):
    words = save(TOKENS if "lang_pairs" in settings else "", **settings)
    assert message in decoded(*words, *flags.split(), status=2).err


def test_another_task_is_refused_unless_the_user_says_that_it_translates(save, languages):
    expected = tagged(decoded(*save(task="translation")).out)
    words = save(task="translation_moe")
    for command in ("generate", "interactive", "translate", "validate"):
        assert "fairseq's task translation_moe" in seqtrain(command, *words, "--cpu", status=2).err
    assert tagged(decoded(*words, "--task", "translation").out) == expected
    for kind, data in (("fairseq", ()), ("ctranslate2", ("--data", languages, *words[3:]))):
        export = "export", "--path", "model.pt", "--format", kind, "--output", kind, *data
        assert "fairseq's task translation_moe" in seqtrain(*export, status=2).err
        seqtrain(*export, "--task", "translation")
    assert load_checkpoint("fairseq").settings["task"] == "translation"
    assert Path("ctranslate2/model.bin").exists()
