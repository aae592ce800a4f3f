"""What a published model's settings say about its lines and its lengths, and what outlasts them."""

import json
import shutil

import pytest

import seqtrain as package
from seqtrain.checkpoint.files import load_checkpoint
from tests.support.commands import seqtrain
from tests.support.pretrained import DIRECTIONS, fine_tune, invented_pairs

LINE = " ".join(invented_pairs(4, seed=5)[0])
BART_CNN = {"num_beams": 4, "length_penalty": 2.0, "min_length": 56, "no_repeat_ngram_size": 3}
NO_TRAINING = "--optimizer", "sgd", "--lr", 0, "--max-update", 1


@pytest.fixture
def with_settings(pretrained, tmp_path):
    def copy(family, **settings):
        folder = shutil.copytree(pretrained(family), tmp_path / family)
        path = folder / "generation_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
        return folder

    return copy


def is_split(folder, direction):
    usual, whole, split = (
        package.load(folder, cpu=True, beam=1, max_len_b=5, split_sentences=choice).translate(
            [LINE], *direction
        )
        for choice in (None, False, True)
    )
    assert whole != split and usual in (whole, split)
    return usual == split


@pytest.mark.parametrize("family", DIRECTIONS)
def test_s77_a_published_translation_model_gets_sentences(pretrained, family):
    assert is_split(pretrained(family), DIRECTIONS[family]) == (family != "bart")


@pytest.mark.parametrize(
    ("settings", "target"),
    [
        ({"min_length": 30}, "de_DE"),
        ({"task_specific_params": {"summarization": {}}}, "de_DE"),
        ({}, "en_XX"),
    ],
)
def test_s77_a_summariser_gets_whole_lines(with_settings, settings, target):
    assert not is_split(with_settings("mbart", **settings), ("en_XX", target))


def test_s78_any_code_names_a_bilingual_model_s_languages(pretrained):
    words = "translate", "--path", pretrained("marian"), "--cpu", "-s", "eng", "-t"
    seqtrain(*words, "ger")
    assert "trained on en to de" in seqtrain(*words, "fra", status=2).err


def test_s79_a_published_limit_cuts_no_long_sentence(with_settings):
    folder = with_settings("m2m100", max_length=6)
    usual, long, short = (
        package.load(folder, cpu=True, beam=1, min_len=3, **limit).translate(["Bada."], "en", "de")
        for limit in ({}, {"max_len_a": 2, "max_len_b": 200}, {"max_len_b": 4})
    )
    assert usual == long != short


@pytest.mark.parametrize(
    ("target", "longest", "dropped"),
    [
        ("Adab.", 142, {"min_len", "lenpen"}),
        (
            " ".join(invented_pairs(1)[1] * 40),
            70,
            {"max_len_a", "max_len_b", "no_repeat_ngram_size"},
        ),
        ("".join(map(chr, range(33, 123))), 142, set()),
    ],
    ids=["short", "long", "fitting"],
)
def test_s79_fine_tuning_drops_the_settings_that_forbid_its_targets(
    with_settings, tmp_path, target, longest, dropped
):
    base, pairs = with_settings("bart", **BART_CNN, max_length=longest), (["Bada."], [target])
    before = load_checkpoint(base).settings["search_defaults"]
    assert dropped < before.keys()
    for updates in (1, 2):  # The second start resumes the run.
        fine_tune(base, tmp_path, "en", "de", *NO_TRAINING, "--max-update", updates, pairs=pairs)
        after = load_checkpoint(tmp_path / "run/checkpoint_last.pt").settings["search_defaults"]
        assert after == {name: before[name] for name in before.keys() - dropped}
