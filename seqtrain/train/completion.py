"""Settles what the settings leave to the data and to the checkpoint, before any worker starts."""

import dataclasses
import logging
import sys
from collections.abc import Mapping
from typing import Any

from seqtrain.checkpoint.contents import Checkpoint
from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.config.checkpoint import LAST
from seqtrain.config.model import ModelOptions
from seqtrain.config.options import flag_of
from seqtrain.config.recipes import leaves_recipe_open, recipe_for, recipe_values
from seqtrain.config.resolve import assemble, assemble_provisionally, choices_in
from seqtrain.config.train import TrainSettings
from seqtrain.data.directory import DataDirectory
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.io import files
from seqtrain.metrics.log import logging_to
from seqtrain.train.text import count_pairs, leaves_tokeniser_open, prepare_text

logger = logging.getLogger(__name__)


def complete(parsed: TrainSettings, overrides: Mapping[str, Any]) -> TrainSettings:
    given = {**choices_in(parsed), **overrides}
    settings = assemble_provisionally(given)
    with logging_to(sys.stdout, settings.log_file):
        base = _base_checkpoint(settings)
        inherited = {} if base is None or "arch" in given else _model_settings(base)
        if settings.trainpref and base is not None and base.vocabulary is not None:
            inherited |= _text_settings(settings, base.vocabulary)
        if leaves_recipe_open(given):
            inherited["recipe"] = recipe_for(_training_pairs(settings, inherited))
        settings = assemble(given, inherited)

        prepared = prepare_text(settings, base) if settings.trainpref else None
        settings = dataclasses.replace(settings, prepared_data=prepared)
        if (recipe := settings.recipe) is None:
            return settings
        if settings.share_all_embeddings and "share_all_embeddings" not in {*given, *inherited}:
            vocabulary = DataDirectory(settings.data_options).vocabulary
            if vocabulary.source != vocabulary.target:
                inherited.update(share_all_embeddings=False, share_decoder_input_output_embed=True)
                settings = dataclasses.replace(assemble(given, inherited), prepared_data=prepared)
        logger.info("recipe %s: %s", recipe, _as_flags(settings, recipe))
        return settings


def _base_checkpoint(settings: TrainSettings) -> Checkpoint | None:
    """The model that this run builds on. A requeued job may have only its own copy left."""
    if settings.starts_from is None or ("arch" in settings.given and not settings.trainpref):
        return None
    for url in (settings.starts_from, files.join(settings.save_dir, LAST)):
        if files.exists(url):
            return load_checkpoint(url)
    return None  # the job names the missing file


def _model_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    return ModelOptions.from_dict(checkpoint.settings).to_dict()


def _text_settings(settings: TrainSettings, vocabulary: Vocabulary) -> dict[str, Any]:
    implied: dict[str, Any] = {
        "source_lang": settings.source_lang or vocabulary.source_lang,
        "target_lang": settings.target_lang or vocabulary.target_lang,
    }
    if leaves_tokeniser_open(settings):
        implied["spm_vocab_size"] = None  # the checkpoint's subwords, not a recipe's
    return implied


def _training_pairs(settings: TrainSettings, inherited: Mapping[str, Any]) -> int:
    if settings.trainpref:
        return count_pairs(dataclasses.replace(settings, **inherited))
    data = DataDirectory(settings.data_options)
    return len(data.subset(settings.train_subset, sys.maxsize, combine=True))


def _as_flags(settings: TrainSettings, recipe: str) -> str:
    """The recipe's settings as they stand after the user's flags."""
    words = []
    for name in recipe_values(recipe, settings.given):
        value = getattr(settings, name)
        if value is True:
            words.append(flag_of(name))
        elif value is not False and value is not None:
            text = ",".join(map(str, value)) if isinstance(value, list) else value
            words.append(f"{flag_of(name)} {text}")
    return " ".join(words)
