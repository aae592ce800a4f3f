"""The model that a run starts with: its values, and which of them are trained, and how."""

import logging

from seqtrain.checkpoint.contents import Checkpoint
from seqtrain.config.train import TrainSettings
from seqtrain.data.dictionary import Dictionary
from seqtrain.data.vectors import load_vectors
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import InputError
from seqtrain.io.cache import local_file
from seqtrain.model.embeddings import Embedding
from seqtrain.model.state import load_state, matching_parameters
from seqtrain.model.transformer import Transformer
from seqtrain.train.finetuning import carried_over

logger = logging.getLogger(__name__)


def initial_model(
    settings: TrainSettings, vocabulary: Vocabulary, checkpoint: Checkpoint | None, origin: str
) -> Transformer:
    complete = checkpoint is not None and vocabulary.has_dictionaries_of(checkpoint.vocabulary)
    model = Transformer(settings, vocabulary, None if complete else settings.seed)
    _freeze(model, settings)
    _make_sparse(model, settings)
    if not complete:
        _load_pretrained(model, settings, vocabulary)
    elif settings.encoder_embed_path or settings.decoder_embed_path:
        logger.info("not reading pretrained vectors: the checkpoint has a row for every token")
    if checkpoint is not None:
        state = checkpoint.model if complete else carried_over(checkpoint, model, vocabulary)
        load_state(model, state, origin)

    sizes = [(p.numel(), p.requires_grad) for p in model.parameters()]
    total, trained = sum(n for n, _ in sizes), sum(n for n, is_trained in sizes if is_trained)
    logger.info("model %s: %s parameters, %s trained", settings.arch, f"{total:,}", f"{trained:,}")
    return model


def _table(model: Transformer, side: str) -> Embedding:
    return (model.encoder if side == "encoder" else model.decoder).embed_tokens


def _freeze(model: Transformer, settings: TrainSettings) -> None:
    for name in matching_parameters(model, settings.freeze, "--freeze"):
        model.get_parameter(name).requires_grad_(False)
    for side in ("encoder", "decoder"):
        if getattr(settings, f"{side}_freeze_embed"):
            _table(model, side).requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("--freeze leaves nothing to train.", "Narrow its patterns.")


def _make_sparse(model: Transformer, settings: TrainSettings) -> None:
    for side in settings.sparse_sides:
        table = _table(model, side)
        other = "decoder" if side == "encoder" else "encoder"
        narrower = f", or limit it with --sparse-embed-side {other}"
        if table is model.decoder.output_projection:
            raise InputError(
                f"--sparse-embed-grad cannot work for the {side}'s table: it is tied to the "
                "output projection, which gives every row a gradient.",
                f"Leave out --share-*{'' if settings.share_all_embeddings else narrower}.",
            )
        if not table.weight.requires_grad:
            raise InputError(
                f"--sparse-embed-grad cannot work for the {side}'s table: it is frozen, so it "
                "has no gradient.",
                f"Leave out one of the flags{narrower}.",
            )
        table.sparse = True
    if "encoder" in settings.sparse_sides and (bags := model.encoder.embed_ngrams) is not None:
        bags.table.sparse = bags.importance.sparse = True


def _load_pretrained(model: Transformer, settings: TrainSettings, vocabulary: Vocabulary) -> None:
    source_path, target_path = settings.encoder_embed_path, settings.decoder_embed_path
    if settings.share_all_embeddings and source_path and target_path:
        if source_path != target_path:
            raise InputError(
                "--share-all-embeddings has one table, but two different vector files are given.",
                "Join the files, and name the result with --encoder-embed-path.",
            )
        target_path = None
    if source_path:
        _load_table(source_path, vocabulary.source, model.encoder.embed_tokens)
    if target_path:
        _load_table(target_path, vocabulary.target, model.decoder.embed_tokens)


def _load_table(path: str, dictionary: Dictionary, table: Embedding) -> None:
    found = load_vectors(str(local_file(path)), dictionary, table.weight.detach().numpy())
    words = len(dictionary.words)
    logger.info(
        "%s: %d of %d dictionary words got a vector (%.1f%%); the others keep random rows",
        *(path, found, words, 100 * found / max(words, 1)),
    )
