"""Fits a checkpoint's embedding matrices to a new vocabulary, and initialises the new rows."""

import logging
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from seqtrain.config.finetune import NewTokenOptions
from seqtrain.errors import InputError
from seqtrain.model.checkpoint import Checkpoint
from seqtrain.model.state import ALL_EMBEDDINGS, OUTPUT_BIAS, SOURCE_EMBEDDINGS, first_names
from seqtrain.model.transformer import Transformer
from seqtrain.text.dictionary import Dictionary
from seqtrain.text.pieces import split_pieces, with_only
from seqtrain.text.tokenizer import SentencePiece
from seqtrain.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 8192  # Copying in parts avoids a second whole matrix in memory.


def state_for_new_vocabulary(
    checkpoint: Checkpoint, model: Transformer, related: Mapping[str, str], *, from_means: bool
) -> dict[str, Tensor]:
    """Fill the model's embedding matrices, and return the checkpoint's weights with them.

    New rows keep their random initial values, unless they start `from_means` of old rows. Each key
    of `related` is a new token that starts as a copy of the token that it maps to.
    """
    stored, current, state = checkpoint.vocabulary, model.vocabulary, dict(checkpoint.model)
    assert stored is not None
    names = first_names(model)
    for side, old, new, keys in (
        ("source", stored.source, current.source, [SOURCE_EMBEDDINGS]),
        ("target", stored.target, current.target, [*ALL_EMBEDDINGS[1:], OUTPUT_BIAS]),
    ):
        origins = _origins(old, new, stored, current) if from_means else {}
        origins |= {token: [known] for token, known in related.items()}
        for key in (key for key in keys if key in names and key in state):
            matrix, first = model.get_parameter(key).detach(), names[key]
            # `load_state` reports any matrix that does not fit.
            if key == first and matrix.shape[1:] == state[key].shape[1:]:
                _fill(matrix, state[key], _kept_rows(old, new))
                _fill_with_means(matrix, state[key], origins, old, new)
                state[key] = matrix
            elif key != first and torch.equal(state[key], checkpoint.model[first]):
                state[key] = state[first]
        before, now = (
            {*dictionary.special_symbols, *dictionary.words} for dictionary in (old, new)
        )
        logger.info(
            f"{side} vocabulary: {len(before & now)} tokens keep their rows, "
            f"{len(now - before)} are new, {len(before - now)} are dropped"
        )
    return state


def related_tokens(
    options: NewTokenOptions, stored: Vocabulary, current: Vocabulary
) -> dict[str, str]:
    """Map the token of each new language of --related-langs to that of its known language."""
    related = {}
    for new, known in options.known_by_new_language.items():
        if stored.languages is None or current.languages is None:
            raise InputError("--related-langs needs a model with language tokens.", "Leave it out.")
        token, origin = current.languages.token(new), stored.languages.token(known)
        if origin not in stored.languages.symbols:
            problem = f"--related-langs names {known}, for which the model has no token."
            raise InputError(problem, f"Choose among {', '.join(stored.languages.names)}.")
        if token in stored.languages.symbols or token not in current.languages.symbols:
            problem = f"--related-langs names {new}, which is not a language that this run adds."
            raise InputError(problem, "Write the new language first, as in: ca=es")
        related[token] = origin
    return related


def count_new_rows(stored: Vocabulary, current: Vocabulary) -> dict[str, int]:
    """Return the number of rows from the first new token on, by the matrix's checkpoint key."""

    def count(old: Dictionary, new: Dictionary) -> int:
        first = next((word for word in new.words if word not in old), None)
        return 0 if first is None else len(new) - new.index(first)

    target_rows = count(stored.target, current.target)
    return dict(
        zip(
            ALL_EMBEDDINGS,
            (count(stored.source, current.source), target_rows, target_rows),
            strict=True,
        )
    )


def _origins(
    old: Dictionary, new: Dictionary, stored: Vocabulary, current: Vocabulary
) -> dict[str, list[str]]:
    """Map each new token to the old tokens whose mean it starts as. An empty list means all."""
    origins: dict[str, list[str]] = {word: [] for word in new.words if word not in old}
    # One dictionary may serve two SentencePiece models. Each model then splits its own pieces.
    for dictionary, before, now in (
        (current.source, stored.source_tokenizer.subwords, current.source_tokenizer.subwords),
        (current.target, stored.target_tokenizer.subwords, current.target_tokenizer.subwords),
    ):
        if origins and dictionary == new and isinstance(before, SentencePiece):
            made = set(now.pieces() if isinstance(now, SentencePiece) else ())
            pieces = [word for word, parts in origins.items() if word in made and not parts]
            splits = split_pieces(with_only(before, old), pieces) if pieces else []
            for piece, split in zip(pieces, splits, strict=True):
                origins[piece] = [part for part in split if part in old]
    language_tokens = origins.keys() & set(current.languages.symbols if current.languages else ())
    return origins | dict.fromkeys(
        language_tokens, stored.languages.symbols if stored.languages else []
    )


def _fill_with_means(
    matrix: Tensor, rows: Tensor, origins: Mapping[str, list[str]], old: Dictionary, new: Dictionary
) -> None:
    mean_of_all = cache(lambda: rows.mean(0, dtype=torch.float32))
    for token, parts in origins.items():
        matrix[new.index(token)] = (
            rows[old.indices(parts)].float().mean(0) if parts else mean_of_all()
        )


def _kept_rows(old: Dictionary, new: Dictionary) -> Tensor:
    """Return [N, 2]: the new row and the old row of each token that is kept."""
    return torch.tensor([(row, old.index(s)) for row, s in enumerate(new.symbols) if s in old])


def _fill(matrix: Tensor, old: Tensor, kept: Tensor) -> None:
    for part in kept.split(_ROWS_AT_ONCE):
        matrix[part[:, 0]] = old[part[:, 1]].float()
