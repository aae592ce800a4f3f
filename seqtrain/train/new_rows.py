"""A checkpoint's token tables under another vocabulary: which rows stay, and how new ones start."""

import logging

import torch
from torch import Tensor

from seqtrain.checkpoint.contents import Checkpoint
from seqtrain.data.dictionary import Dictionary
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.model.state import OUTPUT_BIAS, SOURCE_TABLE, TABLES, first_names
from seqtrain.model.transformer import Transformer

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 8192  # so that no second table is ever in memory


def state_for_new_vocabulary(checkpoint: Checkpoint, model: Transformer) -> dict[str, Tensor]:
    """The checkpoint's weights, with the model's own tables, which this fills.

    They hold fresh values now, which stay in the new rows that have no origin.
    """
    stored, own, state = checkpoint.vocabulary, model.vocabulary, dict(checkpoint.model)
    assert stored is not None
    names = first_names(model)
    for side, old, new, keys in (
        ("source", stored.source, own.source, [SOURCE_TABLE]),
        ("target", stored.target, own.target, [*TABLES[1:], OUTPUT_BIAS]),
    ):
        for key in (key for key in keys if key in names and key in state):
            table, first = model.get_parameter(key).detach(), names[key]
            # Loading names what does not fit.
            if key == first and table.shape[1:] == state[key].shape[1:]:
                _fill(table, state[key], _kept_rows(old, new))
                state[key] = table
            elif key != first and torch.equal(state[key], checkpoint.model[first]):
                state[key] = state[first]
        before, now = ({*each.special_symbols, *each.words} for each in (old, new))
        logger.info(
            f"{side} vocabulary: {len(before & now)} tokens keep their rows, "
            f"{len(now - before)} are new, {len(before - now)} are dropped"
        )
    return state


def count_new_rows(stored: Vocabulary, own: Vocabulary) -> dict[str, int]:
    """By table: how many rows there are from the first new token on."""

    def count(old: Dictionary, new: Dictionary) -> int:
        first = next((word for word in new.words if word not in old), None)
        return 0 if first is None else len(new) - new.index(first)

    of_target = count(stored.target, own.target)
    return dict(zip(TABLES, (count(stored.source, own.source), of_target, of_target), strict=True))


def _kept_rows(old: Dictionary, new: Dictionary) -> Tensor:
    """[N, 2]: a token's row now, and before."""
    return torch.tensor([(row, old.index(s)) for row, s in enumerate(new.symbols) if s in old])


def _fill(table: Tensor, old: Tensor, kept: Tensor) -> None:
    for part in kept.split(_ROWS_AT_ONCE):
        table[part[:, 0]] = old[part[:, 1]].float()
