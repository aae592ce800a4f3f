"""The model that a run starts with: its vocabulary, its values, and which of them are trained."""

import logging
from dataclasses import replace

from torch import Tensor

from seqtrain.checkpoint.contents import Checkpoint
from seqtrain.checkpoint.start import Start
from seqtrain.config.model import ParameterOptions
from seqtrain.config.train import TrainConfig
from seqtrain.data.dictionary import Dictionary
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.data.vectors import load_vectors
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import InputError
from seqtrain.io.cache import local_file
from seqtrain.model.embeddings import Embedding
from seqtrain.model.state import load_state, matching_parameters
from seqtrain.model.transformer import Transformer

logger = logging.getLogger(__name__)


def model_vocabulary(
    cfg: TrainConfig, of_data: Vocabulary, checkpoint: Checkpoint | None, start: Start | None
) -> Vocabulary:
    vocabulary = of_data
    if start is not None and checkpoint is not None and checkpoint.vocabulary is not None:
        # Optimiser state is tied to the old rows, so only a new optimiser can take new ones.
        if start.reset_optimizer and not cfg.job.keep_vocabulary:
            vocabulary = _with_tokenizers_if_none(of_data, checkpoint.vocabulary)
        else:
            kept = _with_tokenizers_if_none(checkpoint.vocabulary, of_data)
            vocabulary = replace(
                kept, source_lang=of_data.source_lang, target_lang=of_data.target_lang
            )
    return vocabulary if cfg.data.trainpref else vocabulary.with_tokenizer_flags(cfg.data)


def _with_tokenizers_if_none(vocabulary: Vocabulary, other: Vocabulary) -> Vocabulary:
    """Text that does not say how it was tokenized is taken to be tokenized as the other's was."""
    if (vocabulary.source_tokenizer, vocabulary.target_tokenizer) != (Tokenizer(), Tokenizer()):
        return vocabulary
    return replace(
        vocabulary, source_tokenizer=other.source_tokenizer, target_tokenizer=other.target_tokenizer
    )


def initial_model(
    cfg: TrainConfig, vocabulary: Vocabulary, checkpoint: Checkpoint | None, origin: str
) -> Transformer:
    options = cfg.parameters
    has_all_rows = checkpoint is not None and vocabulary.has_dictionaries_of(checkpoint.vocabulary)
    model = Transformer(cfg.model, vocabulary, seed=None if has_all_rows else cfg.job.seed)
    _freeze(model, options)
    _make_sparse(model, options)
    if not has_all_rows:
        _load_pretrained(model, options)
    elif options.encoder_embed_path or options.decoder_embed_path:
        logger.info("not reading pretrained vectors: the checkpoint has a row for every token")
    if checkpoint is not None:
        state = checkpoint.model if has_all_rows else _for_new_vocabulary(checkpoint, model)
        load_state(model, state, origin)
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    logger.info(f"model {cfg.model.arch}: {total:,} parameters, {trained:,} trained")
    return model


def _for_new_vocabulary(checkpoint: Checkpoint, model: Transformer) -> dict[str, Tensor]:
    """The checkpoint's weights, in which tokens that are new keep the model's fresh rows."""
    stored, own, state = checkpoint.vocabulary, model.vocabulary, dict(checkpoint.model)
    assert stored is not None
    target_keys = ["decoder.embed_tokens.weight", "decoder.output_projection.weight"]
    for side, old, new, keys in (
        ("source", stored.source, own.source, ["encoder.embed_tokens.weight"]),
        ("target", stored.target, own.target, target_keys),
    ):
        rows = [row for row, symbol in enumerate(new.symbols) if symbol in old]
        old_rows = [old.index(new.symbols[row]) for row in rows]
        for key in keys:
            weight = model.get_parameter(key).detach().clone()
            if weight.shape[1] == state[key].shape[1]:  # otherwise loading names the mismatch
                weight[rows] = state[key][old_rows]
                state[key] = weight
        before, now = ({*each.special_symbols, *each.words} for each in (old, new))
        logger.info(
            f"{side} vocabulary: {len(before & now)} tokens keep their rows, "
            f"{len(now - before)} are new, {len(before - now)} are dropped"
        )
    return state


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
