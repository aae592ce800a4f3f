"""Which recipe a job gets, and those of its values that follow from the data or from a model."""

import dataclasses
import re
import sys
from collections.abc import Iterator
from typing import Any

from seqtrain.checkpoint.start import latest_checkpoint
from seqtrain.config.model import ModelOptions
from seqtrain.config.optim import CROSS_ENTROPIES, CriterionOptions
from seqtrain.config.options import flag_of
from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.config.recipes import (
    AUTO,
    FINETUNE,
    RECIPES,
    finetune_tokens,
    finetune_training,
    recipe_for,
    recipe_values,
)
from seqtrain.config.sizing import CorpusSize, Sizing
from seqtrain.config.train import TrainSettings
from seqtrain.corpus.inputs import Block
from seqtrain.data.directory import DataDirectory
from seqtrain.errors import InputError
from seqtrain.io import files
from seqtrain.model.checkpoint import Checkpoint
from seqtrain.preprocess.directions import find_pairs
from seqtrain.preprocess.subsets import read_context
from seqtrain.text.language_names import is_language, is_named
from seqtrain.text.vocabulary import Vocabulary

_ALPHABET_SAMPLE_BYTES = 20_000_000


def earlier_run(flags: TrainSettings, base: Checkpoint | None) -> Checkpoint | None:
    """The checkpoint whose run this job goes on with, optimiser and all."""
    _, latest = latest_checkpoint(flags) or ("", None)
    if not flags.fine_tunes:
        return latest or base
    stored = {} if latest is None else latest.settings
    restored = stored.get("reset_optimizer") and stored.get("restore_file")
    before = stored.get("finetune_from_model") or restored
    return latest if before and files.same_place(before, str(flags.starts_from)) else None


def choose_recipe(flags: TrainSettings, base: Checkpoint | None) -> str:
    """A run keeps the recipe that it began with."""
    earlier = earlier_run(flags, base)
    name = None if earlier is None else earlier.settings.get("recipe")
    if name in RECIPES and (name != FINETUNE or flags.starts_from):
        return str(name)
    if flags.fine_tunes:
        return FINETUNE
    return AUTO if earlier is None else recipe_for(_count_pairs(flags))


def auto_sizing(flags: TrainSettings, base: Checkpoint | None) -> Sizing:
    """For text this is an estimate, by which the flags are checked before it is prepared."""
    sizing = _sizing_of_text(flags) if flags.trainpref else Sizing(corpus_size(flags))
    if (earlier := earlier_run(flags, base)) is None:
        return sizing
    kept = {name: v for name, v in earlier.parts.get("recipe", {}).items() if v is not None}
    return dataclasses.replace(sizing, kept=kept, kept_workers=earlier.progress.world_size)


def finetuning_values(flags: TrainSettings, base: Checkpoint | None) -> dict[str, Any]:
    """The parts of that recipe that follow from the model."""
    if not flags.starts_from:
        raise InputError(f"--recipe {FINETUNE} needs a model.", "Add --finetune-from-model.")
    if base is None:
        return {}
    model, loss = ModelOptions.from_dict(base.settings), CriterionOptions.from_dict(base.settings)
    # An --arch alone does not tell what the model's own recipe added to it, such as pre-norm.
    values = model.to_dict() if flags.arch == model.arch else {}
    pairs, earlier = _count_pairs(flags), earlier_run(flags, base)
    if earlier is not None and earlier.settings.get("recipe") == FINETUNE:
        # `base` may be the run's own model by now, which no longer tells what was new.
        values |= {name: earlier.settings[name] for name in ("lr", "dropout", "rdrop_alpha")}
    else:
        is_new = base.vocabulary is not None and bool(new_languages(base.vocabulary, flags))
        values |= finetune_training(model, pairs, new_language=is_new, lora=flags.lora_rank > 0)
    if base.settings.get("criterion") in CROSS_ENTROPIES:
        values["label_smoothing"] = loss.smoothing
    if "max_tokens" in recipe_values(FINETUNE, flags.given).keys() - flags.given:
        values["max_tokens"] = finetune_tokens(pairs)
    if not flags.fine_tunes:
        values["grow_vocabulary"] = False  # the optimiser's state is tied to its rows
    return values


def new_languages(model: Vocabulary, settings: TrainSettings) -> list[str]:
    """Those that the model's subwords were not made for. A name such as `src` tells nothing."""
    new = []
    for direction in settings.directions or [
        (str(settings.source_lang), str(settings.target_lang))
    ]:
        for side, language in enumerate(direction):
            known = [model.source_lang, model.target_lang]
            if model.source_tokenizer.subwords != model.target_tokenizer.subwords:
                known = [known[side]]
            elif model.languages is not None:
                known += model.languages.names
            is_new = not any(
                is_named(a, b) for n in known for a, b in ((n, language), (language, n))
            )
            if is_new and all(map(_is_a_language, (language, known[0]))):
                new.append(language)
    tokenizers = model.source_tokenizer, model.target_tokenizer
    return list(dict.fromkeys(new)) if all(t.sentencepiece_model for t in tokenizers) else []


def _is_a_language(name: str) -> bool:
    return name != "mul" and is_language(re.split("[-_]", name)[0])


def recipe_as_flags(settings: TrainSettings) -> str:
    """The recipe's settings as they stand after the user's flags."""
    words, unused = [], settings.unused_in_any_group()
    names = recipe_values(settings.recipe, settings.given, settings.sized)
    names.pop("rdrop_alpha", None)
    if settings.rdrop_alpha:
        names |= dict.fromkeys(["dropout", "rdrop_alpha"])
    for name in names:
        value = None if name in unused else getattr(settings, name)
        if value is True:
            words.append(flag_of(name))
        elif value is not False and value is not None:
            text = ",".join(map(str, value)) if isinstance(value, list) else value
            words.append(f"{flag_of(name)} {text}")
    return " ".join(words)


def corpus_size(settings: TrainSettings) -> CorpusSize:
    """Of a data directory. With DIR1:DIR2, each counts as much as the first."""
    directions: list[int] = []
    tokens = longest = in_an_epoch = 0
    for directory in DataDirectory(settings).each_direction():
        first = directory.subset(settings.train_subset, sys.maxsize, combine=True)
        sides = [side.lengths for side in (first.source, first.target) if side is not None]
        shards = len(directory.training_locations(settings.train_subset))
        directions.append(shards * len(first))
        in_an_epoch += len(first)
        tokens += shards * max(int(lengths.sum()) for lengths in sides)
        longest = max(longest, *(int(lengths.max(initial=0)) for lengths in sides))
    in_an_epoch = min(in_an_epoch, settings.virtual_epoch_size or in_an_epoch)
    pairs = sum(directions)
    epochs_a_pass = max(1, pairs) / max(1, in_an_epoch)
    return CorpusSize(pairs, max(1, tokens), longest, epochs_a_pass, tuple(directions))


def _count_pairs(flags: TrainSettings) -> int:
    if flags.trainpref:
        return sum(len(block.lines) for block in _training_text(flags))
    size = corpus_size(flags)
    return round(size.pairs / size.epochs_a_pass)


def _sizing_of_text(flags: TrainSettings) -> Sizing:
    pairs, text_bytes, alphabet = 0, 0, set[str]()
    for block in _training_text(flags):
        sides = ["\n".join(side) for side in block.sides]
        pairs += len(block.lines)
        if text_bytes < _ALPHABET_SAMPLE_BYTES:  # more text gets more pieces than any alphabet
            alphabet.update(*sides)
        text_bytes += max(len(side.encode(errors="replace")) for side in sides)
    return Sizing.of_text(pairs, text_bytes, len(alphabet))


def _training_text(flags: TrainSettings) -> Iterator[Block]:
    """Twice where both of its directions are trained."""
    corpus = PreprocessSettings.from_dict(
        {**vars(flags), "dataset_impl": "mmap", "task": "translation"}
    )
    corpus.check()
    for pair in find_pairs(corpus):
        context = read_context(pair.settings)
        if corpus.removes("malformed"):
            context.remove_malformed = lambda *_: None  # preparing the text reports them
        times = 1 + ((context.target_lang, context.source_lang) in corpus.directions)
        for each in pair.inputs["train"]:
            for block in each.blocks(context):
                yield from [block] * times
