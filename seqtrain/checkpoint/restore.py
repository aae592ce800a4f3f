"""A model out of a checkpoint, ready to decode or to be measured."""

import dataclasses
import difflib
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.config.model import LayerSelection, ModelOptions
from seqtrain.config.multilingual import MBART_TASK, MULTILINGUAL_TASK, MultilingualOptions
from seqtrain.config.options import names_in
from seqtrain.config.parser import build, integers
from seqtrain.errors import InputError
from seqtrain.finetune.prune import pruned
from seqtrain.io.files import Location
from seqtrain.model.checkpoint import Checkpoint, Progress
from seqtrain.model.state import SOURCE_TABLE, TABLES, TARGET_TABLE, load_state
from seqtrain.model.transformer import Transformer
from seqtrain.text.languages import Languages
from seqtrain.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@dataclass
class LoadedModel:
    model: Transformer
    """On the CPU, in eval mode."""
    vocabulary: Vocabulary
    settings: dict[str, Any]
    progress: Progress
    multi_sentence_share: float | None
    """Of its training sources, if the checkpoint tells."""


def load_model(
    url: Location,
    *,
    vocabulary: Vocabulary | None = None,
    overrides: dict[str, Any] | None = None,
    flags: MultilingualOptions | None = None,
) -> LoadedModel:
    """`vocabulary` is the data directory's, and serves a checkpoint that has none."""
    name = str(url)
    checkpoint, overrides = load_checkpoint(url, "weights"), dict(overrides or {})
    if flags is None or "task" not in flags.given:  # as in fairseq, --task says how to decode
        require_known_task(checkpoint.settings.get("task"), name)
    checkpoint = pruned(checkpoint, _pop_layer_selection(overrides), name)
    checkpoint = with_vocabulary(checkpoint, vocabulary, name, flags)
    assert checkpoint.vocabulary is not None
    if flags is not None:
        _require_agreement(checkpoint.vocabulary.languages, flags, name)
    settings = _overridden(checkpoint.settings, overrides)
    options = ModelOptions.from_dict(settings)
    options.validate()
    model = Transformer(options, checkpoint.vocabulary, seed=None)
    load_state(model, checkpoint.model, name)
    share = checkpoint.parts.get("data", {}).get("multi_sentence_share")
    return LoadedModel(model.eval(), checkpoint.vocabulary, settings, checkpoint.progress, share)


def with_vocabulary(
    checkpoint: Checkpoint,
    vocabulary: Vocabulary | None,
    url: str,
    flags: MultilingualOptions | None = None,
) -> Checkpoint:
    """The checkpoint, with `vocabulary` and its language tokens if it has none of its own."""
    if checkpoint.vocabulary is not None:
        return checkpoint
    if vocabulary is None:
        raise InputError(
            "this checkpoint comes from fairseq, and holds no dictionaries.",
            "Give the data directory that it was trained on as well.",
            url,
        )
    remedy = "Use the dictionaries and the direction that this model was trained with."
    languages = _fairseq_languages(checkpoint.settings, flags or MultilingualOptions(), url)
    if languages is not None:
        vocabulary = vocabulary.with_languages(languages)
        remedy = (
            f"That includes the tokens of {len(languages.names)} languages. Use this model's "
            "dictionaries, or its --fixed-dictionary, and its --lang-dict."
        )
        settings = checkpoint.settings
        if settings.get("extra_data") or set(settings.get("langtoks_specs") or ()) - {"main"}:
            remedy = (
                "It was trained with --extra-data or --langtoks-specs, which seqtrain lacks. They "
                "add symbols: give fairseq's whole dictionary as --fixed-dictionary."
            )
    checkpoint = _without_mask_row(checkpoint, vocabulary)
    for language, dictionary, table in (
        (vocabulary.source_lang, vocabulary.source, SOURCE_TABLE),
        (vocabulary.target_lang, vocabulary.target, TARGET_TABLE),
    ):
        rows = len(checkpoint.model[table])
        if rows != len(dictionary):
            raise InputError(
                f"{table} has {rows} rows, but dict.{language}.txt makes {len(dictionary)}.",
                remedy,
                url,
            )
    return dataclasses.replace(checkpoint, vocabulary=vocabulary)


def _without_mask_row(checkpoint: Checkpoint, vocabulary: Vocabulary) -> Checkpoint:
    """BART's pretraining adds a mask to the dictionary, whose row fairseq too drops afterwards."""
    size, weights = len(vocabulary.source), checkpoint.model
    has_mask = "bart" in checkpoint.settings.get("arch", "") and "<mask>" not in vocabulary.source
    if not (has_mask and len(weights[SOURCE_TABLE]) == size + 1):
        return checkpoint
    tables = {name: weights[name][:size] for name in TABLES}
    return dataclasses.replace(checkpoint, model=weights | tables, optimizer=None)


def _fairseq_languages(
    settings: Mapping[str, Any], flags: MultilingualOptions, url: str
) -> Languages | None:
    """As the checkpoint tells them. The flags serve one of another task, such as mBART's."""
    task, listed = settings.get("task"), flags.lang_pairs or flags.langs or flags.lang_dict
    flags_tell = flags.task != "translation" and listed
    is_mbart = task == MBART_TASK or settings.get("add_lang_token")  # the latter in pretraining
    if is_mbart and not flags_tell:
        return _mbart_languages(settings)
    if task != MULTILINGUAL_TASK:
        return Languages.from_options(flags) if flags_tell and task != "translation" else None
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
        raise InputError(problem, "It has only the plain tokens of languages.", url)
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


def _require_agreement(languages: Languages | None, flags: MultilingualOptions, url: str) -> None:
    if languages is not None:
        languages.require_agreement(flags)
    elif flags.encoder_langtok or flags.decoder_langtok:
        remedy = "Leave out --encoder-langtok and --decoder-langtok."
        raise InputError("this model was trained without language tokens.", remedy, url)


def require_known_task(task: str | None, url: str) -> None:
    """Another of fairseq's tasks may add tokens to a sentence, or search in its own way."""
    if task not in (None, "translation", MULTILINGUAL_TASK, MBART_TASK):
        raise InputError(
            f"this model was trained for fairseq's task {task}, which seqtrain lacks, so it might "
            "be decoded otherwise than there.",
            "If that task reads and decodes text as `translation` does, add --task translation.",
            url,
        )


def _pop_layer_selection(overrides: dict[str, Any]) -> LayerSelection:
    given = {}
    for name in names_in(LayerSelection) & overrides.keys():
        if (value := overrides.pop(name)) is None:
            continue
        try:
            given[name] = integers(str(value))
        except ValueError:
            problem = f"--model-overrides sets {name} to {value!r}."
            raise InputError(problem, "It takes a value such as '0,2,4'.") from None
    return build(LayerSelection, given)


def _overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    model = ModelOptions().to_dict()
    for name, value in overrides.items():
        if name in model:
            kind = (int, float) if isinstance(model[name], float) else type(model[name])
            if model[name] is not None and not isinstance(value, kind):
                raise InputError(
                    f"--model-overrides sets {name} to {value!r}.",
                    f"It takes a value such as {model[name]!r}.",
                )
        elif name in settings:
            logger.warning("--model-overrides: %s is no part of the model; it has no effect", name)
        else:
            nearest = difflib.get_close_matches(name, model, n=1)
            raise InputError(
                f"--model-overrides names {name!r}, which is not a setting of the model.",
                f"Did you mean {nearest[0]!r}?" if nearest else "",
            )
    return {**settings, **{name: overrides[name] for name in overrides if name in model}}
