"""A checkpoint's token tables under another vocabulary: which rows stay, and how new ones start."""

import logging
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from seqtrain.config.finetune import NewTokenOptions
from seqtrain.errors import InputError
from seqtrain.model.checkpoint import Checkpoint
from seqtrain.model.state import OUTPUT_BIAS, SOURCE_TABLE, TABLES, first_names
from seqtrain.model.transformer import Transformer
from seqtrain.text.dictionary import Dictionary
from seqtrain.text.pieces import split_pieces, with_only
from seqtrain.text.tokenizer import SentencePiece
from seqtrain.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 8192  # so that no second table is ever in memory


def state_for_new_vocabulary(
    checkpoint: Checkpoint, model: Transformer, related: Mapping[str, str], *, from_means: bool
) -> dict[str, Tensor]:
    """The checkpoint's weights, with the model's own tables, which this fills.

    They hold fresh values now, which stay in the new rows unless those start `from_means`. A key
    of `related` starts as a copy of its value.
    """
    stored, own, state = checkpoint.vocabulary, model.vocabulary, dict(checkpoint.model)
    assert stored is not None
    names = first_names(model)
    for side, old, new, keys in (
        ("source", stored.source, own.source, [SOURCE_TABLE]),
        ("target", stored.target, own.target, [*TABLES[1:], OUTPUT_BIAS]),
    ):
        origins = _origins(old, new, stored, own) if from_means else {}
        origins |= {token: [known] for token, known in related.items()}
        for key in (key for key in keys if key in names and key in state):
            table, first = model.get_parameter(key).detach(), names[key]
            # Loading names what does not fit.
            if key == first and table.shape[1:] == state[key].shape[1:]:
                _fill(table, state[key], _kept_rows(old, new))
                _fill_with_means(table, state[key], origins, old, new)
                state[key] = table
            elif key != first and torch.equal(state[key], checkpoint.model[first]):
                state[key] = state[first]
        before, now = ({*each.special_symbols, *each.words} for each in (old, new))
        logger.info(
            f"{side} vocabulary: {len(before & now)} tokens keep their rows, "
            f"{len(now - before)} are new, {len(before - now)} are dropped"
        )
    return state


def related_tokens(options: NewTokenOptions, stored: Vocabulary, own: Vocabulary) -> dict[str, str]:
    """For each new language of --related-langs, its token and that of the known one."""
    related = {}
    for new, known in options.known_by_new_language.items():
        if stored.languages is None or own.languages is None:
            raise InputError("--related-langs needs a model with language tokens.", "Leave it out.")
        token, origin = own.languages.token(new), stored.languages.token(known)
        if origin not in stored.languages.symbols:
            problem = f"--related-langs names {known}, for which the model has no token."
            raise InputError(problem, f"Choose among {', '.join(stored.languages.names)}.")
        if token in stored.languages.symbols or token not in own.languages.symbols:
            problem = f"--related-langs names {new}, which is no language that this run adds."
            raise InputError(problem, "Write the new language first, as in: ca=es")
        related[token] = origin
    return related


def count_new_rows(stored: Vocabulary, own: Vocabulary) -> dict[str, int]:
    """By table: how many rows there are from the first new token on."""

    def count(old: Dictionary, new: Dictionary) -> int:
        first = next((word for word in new.words if word not in old), None)
        return 0 if first is None else len(new) - new.index(first)

    of_target = count(stored.target, own.target)
    return dict(zip(TABLES, (count(stored.source, own.source), of_target, of_target), strict=True))


def _origins(
    old: Dictionary, new: Dictionary, stored: Vocabulary, own: Vocabulary
) -> dict[str, list[str]]:
    """For each new token, the old ones that it starts as the mean of. An empty list means all."""
    origins: dict[str, list[str]] = {word: [] for word in new.words if word not in old}
    # One dictionary may serve two SentencePiece models, and then each splits its own pieces.
    for dictionary, before, now in (
        (own.source, stored.source_tokenizer.subwords, own.source_tokenizer.subwords),
        (own.target, stored.target_tokenizer.subwords, own.target_tokenizer.subwords),
    ):
        if origins and dictionary == new and isinstance(before, SentencePiece):
            made = set(now.pieces() if isinstance(now, SentencePiece) else ())
            pieces = [word for word, parts in origins.items() if word in made and not parts]
            splits = split_pieces(with_only(before, old), pieces) if pieces else []
            for piece, split in zip(pieces, splits, strict=True):
                origins[piece] = [part for part in split if part in old]
    of_languages = origins.keys() & set(own.languages.symbols if own.languages else ())
    return origins | dict.fromkeys(
        of_languages, stored.languages.symbols if stored.languages else []
    )


def _fill_with_means(
    table: Tensor, rows: Tensor, origins: Mapping[str, list[str]], old: Dictionary, new: Dictionary
) -> None:
    of_all = cache(lambda: rows.mean(0, dtype=torch.float32))
    for token, parts in origins.items():
        table[new.index(token)] = rows[old.indices(parts)].float().mean(0) if parts else of_all()


def _kept_rows(old: Dictionary, new: Dictionary) -> Tensor:
    """[N, 2]: a token's row now, and before."""
    return torch.tensor([(row, old.index(s)) for row, s in enumerate(new.symbols) if s in old])


def _fill(table: Tensor, old: Tensor, kept: Tensor) -> None:
    for part in kept.split(_ROWS_AT_ONCE):
        table[part[:, 0]] = old[part[:, 1]].float()
