"""The model that a run starts with: its vocabulary, its values, and which of them are trained."""

import logging
from collections import Counter
from dataclasses import replace
from itertools import chain

from seqtrain.checkpoint.start import Start
from seqtrain.config.model import ParameterOptions
from seqtrain.config.multilingual import MBART_TASK, NO_TAG, Direction, LanguageTokenOptions
from seqtrain.config.options import names_in
from seqtrain.config.train import TrainConfig, TrainDataOptions
from seqtrain.data.task import Task
from seqtrain.errors import InputError
from seqtrain.finetune.lora import adapted_rows, add_adapters
from seqtrain.finetune.new_rows import count_new_rows, related_tokens, state_for_new_vocabulary
from seqtrain.io.cache import local_file
from seqtrain.model.checkpoint import Checkpoint
from seqtrain.model.embeddings import Embedding
from seqtrain.model.state import load_state, matching_parameters
from seqtrain.model.transformer import Transformer
from seqtrain.text.dictionary import Dictionary
from seqtrain.text.languages import Languages
from seqtrain.text.tokenizer import Tokenizer
from seqtrain.text.vectors import load_vectors
from seqtrain.text.vocabulary import Vocabulary
from seqtrain.train.lexical import lexical_init

logger = logging.getLogger(__name__)

_MOST_UNKNOWN = 0.05
_MOST_IN_BYTES = 0.2


def model_vocabulary(
    cfg: TrainConfig, task: Task, checkpoint: Checkpoint | None, start: Start | None
) -> Vocabulary:
    vocabulary = of_data = task.vocabulary
    stored, keeps_rows = checkpoint.vocabulary if checkpoint else None, False
    if start is not None and stored is not None:
        # Optimiser state is tied to the old rows, so only a new optimiser can take new ones.
        keeps_rows = cfg.job.keep_vocabulary or not start.reset_optimizer
        if keeps_rows:
            kept = _with_tokenizers_if_none(stored, of_data)
            vocabulary = kept.in_direction(of_data.source_lang, of_data.target_lang)
        else:
            vocabulary = _with_tokenizers_if_none(of_data.with_markers_of(stored), stored)
    if languages := _languages(cfg, task.directions, stored.languages if stored else None):
        if cfg.data.trim_vocabulary:
            languages = languages.narrowed(task.directions)
        vocabulary = vocabulary.with_languages(languages)
    tags = [*(stored.tags if stored else ()), *cfg.data.corpus_tags]
    vocabulary = vocabulary.with_tags(tag for tag in tags if tag != NO_TAG)
    if keeps_rows and start and stored and not vocabulary.has_dictionaries_of(stored):
        new = vocabulary.source.symbols[len(stored.source) :]
        raise InputError(
            f"this model has no row for {' '.join(new)}.",
            "To add languages or tags, start from it with --finetune-from-model, in another "
            "--save-dir and without --keep-vocabulary.",
            start.url,
        )
    flagged = vocabulary if cfg.data.trainpref else vocabulary.with_tokenizer_flags(cfg.data)
    if start is not None and start.resumes:
        return flagged
    if checkpoint is not None and stored is not None:
        related_tokens(cfg.new_tokens, stored, flagged)  # refused also where no row is new
        _check_coverage(cfg, task, flagged)
    has_new_rows = checkpoint is not None and not flagged.has_dictionaries_of(checkpoint.vocabulary)
    if (has_new_rows or flagged != vocabulary) and (
        language := flagged.language_with_other_tokens()
    ):
        raise InputError(
            f"the {language} dictionary does not hold the subwords of the tokenizer, so the model "
            "could not translate raw text.",
            "Leave out the flags that name subwords or dictionaries, or have `seqtrain preprocess` "
            "split the text and build its dictionaries.",
        )
    return flagged


def vocabulary_before_adapting(options: TrainDataOptions, of_data: Vocabulary) -> Vocabulary:
    """That of a fairseq checkpoint, which has none: the data's, as the flags gave it."""
    if not (options.adapts_vocabulary and options.srcdict):
        return of_data
    source, target = map(Dictionary.load, (options.srcdict, options.tgtdict or options.srcdict))
    given = Vocabulary(of_data.source_lang, of_data.target_lang, source, target)
    return given.with_tokenizer_flags(options)


def _languages(
    cfg: TrainConfig, directions: list[Direction], stored: Languages | None
) -> Languages | None:
    """A model keeps its tokens, and their places unless flags name others."""
    if cfg.data.task == MBART_TASK:
        asked = replace(Languages.from_options(cfg.data), directions=tuple(directions))
        stored = replace(stored, placement=asked.placement) if stored else asked
    if not cfg.data.lang_pairs:
        return stored and stored.extended(chain.from_iterable(directions), directions)
    asked = replace(Languages.from_options(cfg.data), directions=tuple(directions))
    languages = stored or asked
    if cfg.data.given & (names_in(LanguageTokenOptions) - {"langs", "lang_dict"}):
        spelling = (asked if "lang_tok_style" in cfg.data.given else languages).spelling
        languages = replace(languages, spelling=spelling, placement=asked.placement)
    source, count = Counter(source for source, _ in directions).most_common(1)[0]
    if count > 1 and "tgt" not in languages.placement:
        logger.warning(
            f"no token tells the model which of {count} languages to translate {source} into: "
            "add --encoder-langtok tgt or --decoder-langtok"
        )
    return languages.extended([*asked.names, *chain.from_iterable(directions)], directions)


def _with_tokenizers_if_none(vocabulary: Vocabulary, other: Vocabulary) -> Vocabulary:
    """Text that does not say how it was tokenized is taken to be tokenized as the other's was,
    unless its dictionaries show that it has other subwords, or none.
    """
    if (vocabulary.source_tokenizer, vocabulary.target_tokenizer) != (Tokenizer(), Tokenizer()):
        return vocabulary
    source, target = other.source_tokenizer, other.target_tokenizer
    borrowed = replace(vocabulary, source_tokenizer=source, target_tokenizer=target)
    if vocabulary.extends(other) or other.extends(vocabulary):
        return borrowed
    if (language := borrowed.language_with_other_tokens()) is None:
        return borrowed
    logger.warning(
        f"the {language} dictionary does not hold the subwords of {source.describe()}, so the new "
        "model will take and give its tokens as they are. To keep the subwords, train on the raw "
        "text with --trainpref"
    )
    return replace(
        vocabulary,
        source_tokenizer=Tokenizer(source.words),
        target_tokenizer=Tokenizer(target.words),
    )


def _check_coverage(cfg: TrainConfig, task: Task, vocabulary: Vocabulary) -> None:
    """Refuse text that the model's vocabulary cannot spell, as that in a new script."""
    if cfg.data.trainpref:
        how = "add --grow-vocabulary; or --spm-vocab-size 8000, without --srcdict and --tgtdict"
    else:
        how = "preprocess it with --spm-vocab-size 8000, and without --srcdict and --tgtdict"
    if cfg.job.keep_vocabulary:
        how += ", and drop --keep-vocabulary"
    remedy = f"To learn subwords for this text, {how}. Tokens that the model has keep their rows."
    for language, coverage in task.coverage(vocabulary):
        if coverage.unknown:
            problem = (
                f"{coverage.unknown:.1%} of the {language} text is in characters that the model "
                f"lacks, such as {coverage.examples}, so it would learn <unk> for them."
            )
            if coverage.unknown > _MOST_UNKNOWN:
                raise InputError(problem, remedy, coverage.path)
            logger.warning(f"{coverage.path}: {problem}")
        if coverage.in_bytes > _MOST_IN_BYTES:
            logger.warning(
                f"{coverage.path}: {coverage.in_bytes:.0%} of the {language} tokens are single "
                f"bytes, which makes sentences long and slow to learn. {remedy}"
            )


def initial_model(
    cfg: TrainConfig, task: Task, checkpoint: Checkpoint | None, origin: str
) -> Transformer:
    options, vocabulary = cfg.parameters, task.vocabulary
    has_all_rows = checkpoint is not None and vocabulary.has_dictionaries_of(checkpoint.vocabulary)
    model = Transformer(cfg.model, vocabulary, seed=None if has_all_rows else cfg.job.seed)
    if options.lexical_init and checkpoint is None:
        lexical_init(model, task.training_set(1))
    if not has_all_rows:
        _load_pretrained(model, options)
    elif options.encoder_embed_path or options.decoder_embed_path:
        logger.info("not reading pretrained vectors: the checkpoint has a row for every token")
    if checkpoint is not None:
        _load_and_adapt(model, checkpoint, cfg, origin)
    elif cfg.lora.lora_rank or cfg.new_tokens.init_new_tokens:
        flag = "--lora-rank" if cfg.lora.lora_rank else "--init-new-tokens"
        raise InputError(f"{flag} needs a trained model.", "Add --finetune-from-model.")
    _freeze(model, options)
    _make_sparse(model, options)
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    logger.info(f"model {cfg.model.arch}: {total:,} parameters, {trained:,} trained")
    return model


def _load_and_adapt(
    model: Transformer, checkpoint: Checkpoint, cfg: TrainConfig, origin: str
) -> None:
    stored, state = checkpoint.vocabulary, checkpoint.model
    assert stored is not None
    if checkpoint.settings.get("lora_rank"):  # the job goes on with these adapters
        add_adapters(model, cfg.lora, cfg.job.seed, adapted_rows(state))
        load_state(model, state, origin)
        return
    if not model.vocabulary.has_dictionaries_of(stored):
        default = "mean" if cfg.data.grows_vocabulary else "random"
        from_means = (cfg.new_tokens.init_new_tokens or default) == "mean"
        related = related_tokens(cfg.new_tokens, stored, model.vocabulary)
        state = state_for_new_vocabulary(checkpoint, model, related, from_means=from_means)
    load_state(model, state, origin)
    if cfg.lora.lora_rank:
        add_adapters(model, cfg.lora, cfg.job.seed, count_new_rows(stored, model.vocabulary))


def _freeze(model: Transformer, options: ParameterOptions) -> None:
    for name in matching_parameters(model, options.freeze, "--freeze"):
        model.get_parameter(name).requires_grad_(False)
    if options.encoder_freeze_embed:
        model.encoder.embed_tokens.requires_grad_(False)
    if options.decoder_freeze_embed:
        model.decoder.embed_tokens.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("--freeze leaves nothing to train.", "Narrow its patterns.")


def _make_sparse(model: Transformer, options: ParameterOptions) -> None:
    for side in options.sparse_sides:
        embedding = (model.encoder if side == "encoder" else model.decoder).embed_tokens
        other = "decoder" if side == "encoder" else "encoder"
        narrower = f", or limit it with --sparse-embed-side {other}"
        if embedding is model.decoder.output_projection:
            raise InputError(
                f"--sparse-embed-grad cannot work for the {side}'s table: it is tied to the "
                "output projection, which gives every row a gradient.",
                f"Leave out --share-*{'' if model.options.share_all_embeddings else narrower}.",
            )
        if not embedding.weight.requires_grad:
            raise InputError(
                f"--sparse-embed-grad cannot work for the {side}'s table: it is frozen, so it "
                "has no gradient.",
                f"Leave out one of the flags{narrower}.",
            )
        embedding.sparse = True
    if "encoder" in options.sparse_sides and (ngrams := model.encoder.embed_ngrams) is not None:
        ngrams.table.sparse = ngrams.importance.sparse = True


def _load_pretrained(model: Transformer, options: ParameterOptions) -> None:
    source_path, target_path = options.encoder_embed_path, options.decoder_embed_path
    if model.options.share_all_embeddings and source_path and target_path:
        if source_path != target_path:
            raise InputError(
                "--share-all-embeddings has one table, but two different vector files are given.",
                "Join the files, and name the result with --encoder-embed-path.",
            )
        target_path = None
    if source_path:
        _load_vectors(source_path, model.vocabulary.source, model.encoder.embed_tokens)
    if target_path:
        _load_vectors(target_path, model.vocabulary.target, model.decoder.embed_tokens)


def _load_vectors(path: str, dictionary: Dictionary, embedding: Embedding) -> None:
    found = load_vectors(str(local_file(path)), dictionary, embedding.weight.detach().numpy())
    words = len(dictionary.words)
    logger.info(
        f"{path}: {found} of {words} dictionary words got a vector "
        f"({found / max(words, 1):.1%}); the others keep random rows"
    )
