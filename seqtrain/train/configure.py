"""Resolves what the flags leave to the data and to a checkpoint, before any worker starts.

With --trainpref, this also prepares the text, once, in the cache.
"""

import dataclasses
import logging
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from seqtrain.checkpoint.files import load_checkpoint, may_exist
from seqtrain.checkpoint.start import latest_checkpoint
from seqtrain.config.checkpoint import LAST
from seqtrain.config.data import TokenizerOptions
from seqtrain.config.finetune import VocabularyOptions
from seqtrain.config.model import ARCHITECTURES, ModelOptions
from seqtrain.config.options import flag_of, names_in
from seqtrain.config.preprocess import (
    SPM_OPTIONS_OF_VERSION_1,
    DictionaryOptions,
)
from seqtrain.config.recipes import (
    AUTO,
    FINETUNE,
    OPTIMISER_CHOICES,
    RECIPES,
    leaves_recipe_open,
)
from seqtrain.config.resolve import grouped, resolve
from seqtrain.config.sizing import Sizing
from seqtrain.config.train import TrainConfig, TrainSettings
from seqtrain.data.directory import DataDirectory
from seqtrain.errors import InputError, explaining_system_errors
from seqtrain.io import files
from seqtrain.io.outputs import temporary_directory
from seqtrain.metrics.log import logging_to
from seqtrain.model.checkpoint import Checkpoint
from seqtrain.preprocess.prepare import cached_directory
from seqtrain.text.vocabulary import Vocabulary
from seqtrain.train.recipe import (
    auto_sizing,
    choose_recipe,
    corpus_size,
    finetuning_values,
    new_languages,
    recipe_as_flags,
)

logger = logging.getLogger(__name__)


def configure(given: Mapping[str, Any]) -> TrainConfig:
    """`given` is what the user chose."""
    flags = resolve(given)
    with explaining_system_errors(), logging_to(sys.stdout, flags.log_file):
        base = _base_checkpoint(flags)
        inherited = {} if base is None else _inherited_from(base, flags)
        if leaves_recipe_open(given):
            inherited["recipe"] = choose_recipe(dataclasses.replace(flags, **inherited), base)
        flags, sizing = dataclasses.replace(flags, **inherited), None
        if flags.recipe == FINETUNE:
            inherited |= finetuning_values(flags, base)
        elif flags.recipe == AUTO:
            sizing = auto_sizing(flags, base)
        inherited |= _left_by_earlier_runs(resolve(given, inherited, sizing), base)
        settings = resolve(given, inherited, sizing)
        if settings.recipe is None:
            _check_that_no_recipe_is_meant(settings)

        prepared = _prepare_text(settings, base) if settings.trainpref else None
        on_data = dataclasses.replace(settings, data=prepared or settings.data)
        if sizing is not None and prepared:
            sizing = dataclasses.replace(sizing, corpus=corpus_size(on_data))
        if settings.share_all_embeddings and "share_all_embeddings" not in {*given, *inherited}:
            inherited |= _sharing_that_the_data_allows(on_data) if settings.recipe else {}
        final = partial(_final, given, inherited, sizing, prepared)
        if sizing is None:
            return final(1)
    cfg = grouped(resolve(given, inherited, sizing), prepared)
    return dataclasses.replace(cfg, for_workers=final)


def _final(
    given: Mapping[str, Any],
    inherited: Mapping[str, Any],
    sizing: Sizing | None,
    prepared: str | None,
    workers: int,
) -> TrainConfig:
    settings = resolve(given, inherited, sizing and dataclasses.replace(sizing, workers=workers))
    if settings.recipe is not None:
        logger.info("recipe %s: %s", settings.recipe, recipe_as_flags(settings))
    return grouped(settings, prepared)


def _left_by_earlier_runs(settings: TrainSettings, base: Checkpoint | None) -> dict[str, Any]:
    """What follows from the model to fine-tune, or from the run to resume."""
    values: dict[str, Any] = {}
    if settings.grow_vocabulary and base is not None and base.vocabulary is not None:
        values["new_pieces_for"] = new_languages(base.vocabulary, settings)
    if settings.spm_vocab_size:
        values |= _earlier_spm_options(settings, base)
    if settings.pack and _goes_on_in_one_packed_shape(settings, base):
        values["one_packed_shape"] = True
    return values


def _sharing_that_the_data_allows(settings: TrainSettings) -> dict[str, bool]:
    """A recipe shares all embeddings, which takes one dictionary for both languages."""
    vocabulary = DataDirectory(settings).vocabulary
    if vocabulary.source == vocabulary.target:
        return {}
    return {"share_all_embeddings": False, "share_decoder_input_output_embed": True}


def _base_checkpoint(flags: TrainSettings) -> Checkpoint | None:
    """The model that this run builds on. A requeued job may have only its own copy left."""
    last, starts_from = files.join(flags.save_dir, LAST), flags.starts_from
    if flags.arch not in ARCHITECTURES:
        logger.info(
            f"there is no architecture {flags.arch!r} here, so the checkpoint gives the sizes"
        )
        starts_from = starts_from or last
    may_follow_model = flags.recipe == FINETUNE or leaves_recipe_open(flags.given)
    if starts_from is None or (_names_sizes(flags) and not (flags.trainpref or may_follow_model)):
        return None
    url = next(filter(may_exist, (starts_from, last)), None)
    return None if url is None else load_checkpoint(url, "none")  # the job names the missing file


def _names_sizes(flags: TrainSettings) -> bool:
    return "arch" in flags.given and flags.arch in ARCHITECTURES


def _inherited_from(base: Checkpoint, flags: TrainSettings) -> dict[str, Any]:
    inherited = {} if _names_sizes(flags) else ModelOptions.from_dict(base.settings).to_dict()
    if flags.trainpref and base.vocabulary is not None:
        inherited |= {} if flags.lang_pairs else _languages_of(base.vocabulary, flags)
        if _leaves_tokenizer_open(flags):
            inherited["spm_vocab_size"] = None  # the checkpoint's subwords, not a recipe's
    return inherited


def _languages_of(model: Vocabulary, flags: TrainSettings) -> dict[str, Any]:
    """Those that the flags leave out."""
    source, target = flags.source_lang, flags.target_lang
    if model.languages is None:
        source, target = source or model.source_lang, target or model.target_lang
    elif len(model.languages.directions) > 1 and not (source or target):
        return {"lang_pairs": ["-".join(direction) for direction in model.languages.directions]}
    elif not (source and target):
        source, target = model.languages.direction(source, target)
    return {"source_lang": source, "target_lang": target}


def _check_that_no_recipe_is_meant(settings: TrainSettings) -> None:
    """A rate alone turns the recipe off. fairseq's commands also name a model and an optimiser."""
    if "optimizer" in settings.given and ("arch" in settings.given or settings.starts_from):
        return
    flags = " and ".join(flag_of(name) for name in OPTIMISER_CHOICES if name in settings.given)
    url, latest = latest_checkpoint(settings) or ("", None)
    stored = {} if latest is None else latest.settings
    starts = ("finetune_from_model", "restore_file", "reset_optimizer")
    if stored.get("recipe") and all(stored[name] == getattr(settings, name) for name in starts):
        raise InputError(
            f"this run has the recipe {stored['recipe']}, which {flags} would turn off.",
            f"Add --recipe {stored['recipe']} to go on with it, or choose another --save-dir.",
            url,
        )
    logger.warning(
        f"with {flags}, no recipe is chosen, and every other setting has fairseq's default. "
        f"To change only this in a recipe, add --recipe and one of {', '.join(RECIPES)}"
    )


def _earlier_spm_options(settings: TrainSettings, base: Checkpoint | None) -> dict[str, Any]:
    """A run that goes on must learn the model that it had, whatever the defaults are now."""
    _, earlier = latest_checkpoint(settings) or ("", None)
    if earlier is None and (settings.keep_vocabulary or not settings.finetune_from_model):
        earlier = base
    if earlier is None or not earlier.settings.get("spm_vocab_size"):
        return {}
    return {name: earlier.settings.get(name, old) for name, old in SPM_OPTIONS_OF_VERSION_1.items()}


def _goes_on_in_one_packed_shape(settings: TrainSettings, base: Checkpoint | None) -> bool:
    """A position in an epoch counts the batches that it had. Version 0.1 always packed so."""
    _, earlier = latest_checkpoint(settings) or ("", None)
    if earlier is None and "restore_file" in settings.given and files.exists(settings.restore_file):
        earlier = base or load_checkpoint(settings.restore_file, "none")
    stored = {} if earlier is None else earlier.settings
    return bool(stored.get("pack") and stored.get("one_packed_shape", True))


def _prepare_text(settings: TrainSettings, base: Checkpoint | None) -> str:
    """The data directory. A model to fine-tune lends it what the flags do not ask for anew."""
    if not (settings.validpref or settings.valid_size or settings.disable_validation):
        raise InputError(
            "there is no text to validate on.",
            "Name it with --validpref, hold out pairs with --valid-size 1000, "
            "or pass --disable-validation.",
        )
    inherited = base.vocabulary if base else None
    if inherited is None:
        if base and not (settings.srcdict and (settings.tgtdict or settings.joined_dictionary)):
            # A new dictionary of the same size would load, and every row would be another word's.
            raise InputError(
                "this checkpoint comes from fairseq, and holds no dictionaries for the text.",
                "Give those it was trained with, as --srcdict and --tgtdict.",
                settings.starts_from,
            )
        return str(cached_directory(settings))
    changes: dict[str, Any] = {}
    with temporary_directory() as folder:
        if _leaves_tokenizer_open(settings):
            source, target = inherited.source_tokenizer, inherited.target_tokenizer
            if settings.lang_pairs and source.subwords != target.subwords:
                raise InputError(
                    "this model has subwords for each side, so it learns one direction at a time.",
                    "Name that with -s and -t, in place of --lang-pairs.",
                    settings.starts_from,
                )
            changes |= inherited.save_tokenizers(folder)
            if not may_exist(str(settings.starts_from)):  # the run's own copy is adapted already
                changes |= VocabularyOptions().to_dict()
                changes["given"] = settings.given - names_in(VocabularyOptions)
            if not settings.given & names_in(DictionaryOptions):
                logger.info("the text gets the checkpoint's tokenizer and dictionaries")
                changes |= _dictionary_flags(inherited, folder)
        return str(cached_directory(dataclasses.replace(settings, **changes)))


def _leaves_tokenizer_open(settings: TrainSettings) -> bool:
    return not settings.given & {*names_in(TokenizerOptions), "spm_vocab_size"}


def _dictionary_flags(vocabulary: Vocabulary, folder: Path) -> dict[str, Any]:
    vocabulary.source.save(folder / "source.txt")
    vocabulary.target.save(folder / "target.txt")
    return {"srcdict": str(folder / "source.txt"), "tgtdict": str(folder / "target.txt")}
