"""Gives a fairseq checkpoint, which holds no dictionaries, the vocabulary of its data."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from seqtrain.config.multilingual import MBART_TASK, MULTILINGUAL_TASK, MultilingualOptions
from seqtrain.errors import InputError
from seqtrain.model.checkpoint import Checkpoint
from seqtrain.model.state import ALL_EMBEDDINGS, SOURCE_EMBEDDINGS, TARGET_EMBEDDINGS
from seqtrain.text.languages import Languages
from seqtrain.text.vocabulary import Vocabulary


def with_language_tokens(
    data: Vocabulary, checkpoint: Checkpoint, flags: MultilingualOptions, url: str
) -> Vocabulary:
    """Add the tokens that fairseq added to the data's dictionaries when it built this model."""
    languages = _fairseq_languages(checkpoint.settings, flags, url)
    return data if languages is None else data.with_languages(languages)


def with_vocabulary(checkpoint: Checkpoint, vocabulary: Vocabulary, url: str) -> Checkpoint:
    """Give the checkpoint this vocabulary, if its embedding matrices have the right sizes."""
    settings = checkpoint.settings
    remedy = "Use the dictionaries and the direction that this model was trained with."
    if vocabulary.languages is not None:
        remedy = (
            f"That includes the tokens of {len(vocabulary.languages.names)} languages. Use this "
            "model's dictionaries, or its --fixed-dictionary, and its --lang-dict."
        )
        if settings.get("extra_data") or set(settings.get("langtoks_specs") or ()) - {"main"}:
            remedy = (
                "It was trained with --extra-data or --langtoks-specs, which seqtrain lacks. They "
                "add symbols: give fairseq's whole dictionary as --fixed-dictionary."
            )
    checkpoint = _without_mask_row(checkpoint, vocabulary)
    for language, dictionary, key in (
        (vocabulary.default_direction[0], vocabulary.source, SOURCE_EMBEDDINGS),
        (vocabulary.default_direction[1], vocabulary.target, TARGET_EMBEDDINGS),
    ):
        rows = len(checkpoint.model[key])
        if rows != len(dictionary):
            problem = f"{key} has {rows} rows, but dict.{language}.txt makes {len(dictionary)}."
            raise InputError(problem, remedy, url)
    return dataclasses.replace(checkpoint, vocabulary=vocabulary)


def _without_mask_row(checkpoint: Checkpoint, vocabulary: Vocabulary) -> Checkpoint:
    """Drop the <mask> row that BART's pretraining adds, as fairseq does afterwards."""
    size, weights = len(vocabulary.source), checkpoint.model
    has_mask = "bart" in checkpoint.settings.get("arch", "") and "<mask>" not in vocabulary.source
    if not (has_mask and len(weights[SOURCE_EMBEDDINGS]) == size + 1):
        return checkpoint
    matrices = {name: weights[name][:size] for name in ALL_EMBEDDINGS}
    return dataclasses.replace(checkpoint, model=weights | matrices, optimizer=None)


def _fairseq_languages(
    settings: Mapping[str, Any], flags: MultilingualOptions, url: str
) -> Languages | None:
    """Read the languages from the checkpoint, or from the flags if its task names none."""
    task, listed = settings.get("task"), flags.lang_pairs or flags.langs or flags.lang_dict
    flags_name_languages = flags.task != "translation" and listed
    is_mbart = task == MBART_TASK or settings.get("add_lang_token")  # Pretraining sets the latter.
    if is_mbart and not flags_name_languages:
        return _mbart_languages(settings)
    if task != MULTILINGUAL_TASK:
        return (
            Languages.from_options(flags)
            if flags_name_languages and task != "translation"
            else None
        )
    stored = MultilingualOptions.from_dict(settings)
    if isinstance(pairs := settings.get("lang_pairs"), str):
        stored.lang_pairs = pairs.split(",")
    if isinstance(names := settings.get("langs"), str):
        stored.langs = names.split(",")
    specs = (settings.get("langtoks") or {}).get("main")
    if specs is not None:
        stored.encoder_langtok, stored.decoder_langtok = specs[0], bool(specs[1])
    if not {None, "src", "tgt"}.issuperset(specs or ()):
        problem = f"this model has --langtoks {specs}, which seqtrain lacks."
        raise InputError(
            problem, "seqtrain supports only the plain language tokens src and tgt.", url
        )
    if stored.lang_dict and (flags.langs or flags.lang_dict):
        stored.langs, stored.lang_dict = flags.langs, flags.lang_dict
    elif stored.lang_dict and not os.path.isfile(stored.lang_dict):
        problem = f"this model's languages were listed in {stored.lang_dict}, which is not here."
        raise InputError(problem, "Name that file with --lang-dict.", url)
    return Languages.from_options(stored)


def _mbart_languages(settings: Mapping[str, Any]) -> Languages:
    stored = MultilingualOptions.from_dict({**settings, "task": MBART_TASK})
    stored.langs = str(settings.get("langs", "")).split(",")
    if settings.get("source_lang") and settings.get("target_lang"):
        stored.lang_pairs = [f"{settings['source_lang']}-{settings['target_lang']}"]
    return Languages.from_options(stored)
