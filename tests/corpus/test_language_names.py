"""Which names of columns and files stand for a language."""

import pytest

from seqtrain.text.language_names import direction_in_path, is_named, match_language


@pytest.mark.parametrize(
    "name", ["de", "DE", "deu", "ger", "de_AT", "deu_Latn", "German", "Deutsch", "Text (de)"]
)
def test_codes_and_names_stand_for_a_language(name):
    assert is_named(name, "de") and is_named(name, "German") and not is_named(name, "nl")


@pytest.mark.parametrize(
    "name", ["English is hard.", "en_score", "en_old", "en_note", "end", "", "en\ud800"]
)
def test_a_name_that_only_starts_like_a_language_is_none(name):
    assert not is_named(name, "en")


@pytest.mark.parametrize(
    ("names", "language", "expected"),
    [
        (("swh_Latn", "swe_Latn"), "sw", [0]),
        (("English", "Hindi"), "hi", [1]),
        (("Kiingereza", "Kiswahili"), "sw", [1]),
        (("prs_Arab", "pes_Arab"), "fa", [1]),
        (("arb_Arab", "ar-EG"), "ar", [1]),
        (("twi_Latn", "aka_Latn"), "ak", [1]),
        (("pt-PT", "por_BR", "pt"), "pt-BR", [1]),
        (("zho_Hans", "zho_Hant", "yue_Hant"), "zh", [0, 1]),
        (("src", "tgt"), "sc", []),
    ],
)
def test_the_closest_forms_of_a_language_match(names, language, expected):
    assert match_language(names, language) == expected


def test_the_name_of_a_file_goes_before_that_of_its_folder():
    assert direction_in_path("de-en/train.tsv", "en", "de") == "reverse"
    assert direction_in_path("de-en/eng2deu.tsv", "en", "de") == "forward"
    assert direction_in_path("de-en/data/train.tsv", "en", "de") is None
