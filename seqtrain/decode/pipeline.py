"""Loads the translation pipeline that a command's flags name: models, vocabulary and search."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from seqtrain.backends.base import Backend
from seqtrain.checkpoint.restore import LoadedModel, load_model
from seqtrain.config.data import DataOptions, LanguageOptions
from seqtrain.config.decode import DecodingOptions
from seqtrain.config.model import PositionLimits
from seqtrain.config.options import flag_of
from seqtrain.config.plugins import load_user_dir
from seqtrain.config.search import SearchOptions, with_search_defaults
from seqtrain.data.directory import DataDirectory
from seqtrain.decode.alignment import UnkReplacer, read_replacements
from seqtrain.decode.generator import SequenceGenerator, retain_dropout
from seqtrain.decode.text import Detokenizer, SourceReader
from seqtrain.errors import InputError
from seqtrain.launch.start import single_backend
from seqtrain.model.embeddings import DTYPES
from seqtrain.model.transformer import Transformer
from seqtrain.text.tokenizer import Tokenizer
from seqtrain.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_FEW_WITH_SEVERAL_SENTENCES = 0.1  # corpora of sentences have some such lines too


@dataclass(frozen=True)
class Pipeline:
    """Text to ids, the search, and ids to text."""

    generator: SequenceGenerator
    limits: PositionLimits
    reader: SourceReader
    source: Detokenizer
    target: Detokenizer
    vocabulary: Vocabulary
    """As stored with the model or its data, before any flag."""
    directory: DataDirectory | None
    trained_on_single_sentences: bool | None
    """Whether the training sources were single sentences. None if a checkpoint does not tell."""
    asked: tuple[str | None, str | None]
    """The languages that the flags or the data name."""

    def in_direction(self, source: str | None = None, target: str | None = None) -> "Pipeline":
        """A multilingual model needs this before it translates. None stands for what was asked."""
        if (languages := self.vocabulary.languages) is None:
            if source or target:
                _check_direction(
                    self.vocabulary, None, LanguageOptions(source_lang=source, target_lang=target)
                )
            return self
        direction = languages.direction(source or self.asked[0], target or self.asked[1])
        if not languages.was_trained(direction):
            logger.warning("the model was not trained on {} to {}".format(*direction))
        flagged = self.reader.vocabulary.in_direction(*direction)
        return dataclasses.replace(
            self,
            generator=dataclasses.replace(self.generator, vocabulary=flagged),
            reader=dataclasses.replace(self.reader, vocabulary=flagged),
            source=dataclasses.replace(self.source, tokenizer=flagged.source_tokenizer),
            target=dataclasses.replace(self.target, tokenizer=flagged.target_tokenizer),
            vocabulary=self.vocabulary.in_direction(*direction),
        )


def load_pipeline(settings: DecodingOptions) -> Pipeline:
    load_user_dir(settings.user_dir)  # to refuse a plug-in that changes what the model computes
    dtype = DTYPES[settings.format(on_xla=settings.wants_xla)]
    backend = single_backend(settings)
    directory = None if settings.data is None else DataDirectory(settings)
    loaded = _load_models(settings, directory)
    models, vocabulary = [member.model for member in loaded], loaded[0].vocabulary
    asked = settings.source_lang, settings.target_lang
    if vocabulary.languages is None:
        if directory is not None and not any(asked):
            directory = _in_direction_of(vocabulary, directory, settings)
        _check_direction(vocabulary, directory, settings)
    elif directory is not None and len(directory.each_direction()) == 1:
        asked = directory.direction
    elif _was_tuned_on_one_direction(loaded[0]):
        asked = asked[0] or vocabulary.source_lang, asked[1] or vocabulary.target_lang
    vocabulary.source_prefix(settings.source_tag)  # refuses a tag that the model lacks
    if directory is not None:
        vocabulary = _with_tokenizers_of(directory.vocabulary, vocabulary)

    placed = [model.for_inference(backend.device, dtype) for model in models]
    limits = _limits(settings, models)
    flagged = vocabulary.with_tokenizer_flags(settings)
    return Pipeline(
        SequenceGenerator(
            placed,
            _search_options(settings, models[0].options.search_defaults),
            backend,
            settings.batch_tokens,
            settings.batch_size,
            dropout_seed=_retain_dropout(placed, backend, settings),
            aligns=_aligns(loaded, settings),
            unk_replacer=_unk_replacer(vocabulary, settings),
        ),
        limits,
        SourceReader(
            flagged,
            limits.max_source_positions,
            truncate=settings.truncate_source,
            skip=settings.skip_invalid_size_inputs_valid_test,
            tag=settings.source_tag,
        ),
        Detokenizer(flagged.source, flagged.source_tokenizer, settings.post_process),
        Detokenizer(flagged.target, flagged.target_tokenizer, settings.post_process),
        vocabulary,
        directory,
        _trained_on_single_sentences(loaded),
        asked,
    )


def _load_models(settings: DecodingOptions, directory: DataDirectory | None) -> list[LoadedModel]:
    logger.info(f"loading model(s) from {settings.path}")
    fallback = None if directory is None else directory.vocabulary
    loaded = [
        load_model(path, vocabulary=fallback, overrides=settings.model_overrides, flags=settings)
        for path in settings.paths
    ]
    first = loaded[0].vocabulary
    for path, member in zip(settings.paths, loaded, strict=True):
        own = member.vocabulary.in_direction(first.source_lang, first.target_lang)
        same_marks = (own.source_prefix(), own.source_suffix) == (
            first.source_prefix(),
            first.source_suffix,
        )
        same_start = (own.start_id, own.forced_ids) == (first.start_id, first.forced_ids)
        if not (own.has_dictionaries_of(first) and same_start and same_marks):
            raise InputError(
                f"its dictionaries are not those of {settings.paths[0]}.",
                "The models of an ensemble must share their dictionaries and language tokens.",
                path,
            )
    return loaded


def _was_tuned_on_one_direction(loaded: LoadedModel) -> bool:
    """A published model has a token for every language, and fine-tuning tells which are meant."""
    languages = loaded.vocabulary.languages
    is_published = languages is not None and not languages.directions
    return is_published and loaded.settings.get("lang_pairs") == []


def _search_options(settings: DecodingOptions, defaults: Mapping[str, Any]) -> SearchOptions:
    options = with_search_defaults(settings, defaults)
    before, after = (each.group(SearchOptions).to_dict() for each in (settings, options))
    if taken := [
        f"{flag_of(name)} {value}" for name, value in after.items() if value != before[name]
    ]:
        logger.info(f"searching with the model's own {' '.join(taken)}")
    return options


def _retain_dropout(
    models: list[Transformer], backend: Backend, settings: DecodingOptions
) -> int | None:
    """The seed of the dropout, if it is to stay on."""
    if not settings.retain_dropout:
        return None
    if not any(model.options.has_dropout for model in models):
        logger.warning("--retain-dropout has no effect, as the model has no dropout")
    for model in models:
        retain_dropout(model, settings.modules_with_dropout)
    backend.ops.portable_attention_dropout = True  # a GPU's own masks depend on the batch
    return settings.seed


def _aligns(loaded: list[LoadedModel], settings: DecodingOptions) -> bool:
    if settings.print_alignment is None and settings.replace_unk is None:
        return False
    for path, member in zip(settings.paths, loaded, strict=True):
        if member.settings.get("full_context_alignment"):
            problem = "this model aligns with --full-context-alignment, which seqtrain lacks."
            raise InputError(problem, "Leave out --print-alignment and --replace-unk.", path)
    return True


def _unk_replacer(vocabulary: Vocabulary, settings: DecodingOptions) -> UnkReplacer | None:
    if settings.replace_unk is None:
        return None
    return UnkReplacer(
        read_replacements(settings.replace_unk),
        vocabulary.target.unk,
        before=len(vocabulary.source_prefix(settings.source_tag)),
        after=len(vocabulary.source_suffix),
    )


def _trained_on_single_sentences(loaded: list[LoadedModel]) -> bool | None:
    shares = [m.multi_sentence_share for m in loaded if m.multi_sentence_share is not None]
    return min(shares) < _FEW_WITH_SEVERAL_SENTENCES if len(shares) == len(loaded) else None


def _in_direction_of(
    model: Vocabulary, directory: DataDirectory, options: DataOptions
) -> DataDirectory:
    data = directory.vocabulary
    if (data.target_lang, data.source_lang) != (model.source_lang, model.target_lang):
        return directory
    languages = {"source_lang": model.source_lang, "target_lang": model.target_lang}
    return DataDirectory(DataOptions.from_dict({**vars(options), **languages}))


def _check_direction(
    model: Vocabulary, directory: DataDirectory | None, flags: LanguageOptions
) -> None:
    own = model.source_lang, model.target_lang
    asked = flags.source_lang or own[0], flags.target_lang or own[1]
    if directory is not None:
        asked = directory.vocabulary.source_lang, directory.vocabulary.target_lang
    if asked == own:
        return
    problem = f"the model was trained on {own[0]} to {own[1]}, not {asked[0]} to {asked[1]}"
    # Data may call its languages otherwise, and one dictionary may serve both directions.
    if directory is None or (asked == own[::-1] and model.source != model.target):
        raise InputError(f"{problem}.", "Leave out --source-lang and --target-lang.")
    logger.warning(problem)


def _with_tokenizers_of(data: Vocabulary, model: Vocabulary) -> Vocabulary:
    """A model that does not know its subwords learns them from data with its very dictionaries."""
    if model.source_tokenizer != Tokenizer() or not model.extends(data):
        return model
    return dataclasses.replace(
        model, source_tokenizer=data.source_tokenizer, target_tokenizer=data.target_tokenizer
    )


def _limits(settings: DecodingOptions, models: list[Transformer]) -> PositionLimits:
    limits = models[0].options.lowered(settings.max_source_positions, settings.max_target_positions)
    for other in (model.options for model in models[1:]):
        limits = limits.lowered(other.max_source_positions, other.max_target_positions)
    return limits
