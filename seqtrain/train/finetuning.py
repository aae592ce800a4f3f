"""Starting from a model whose vocabulary may differ from the data's."""

import logging
from dataclasses import replace

from torch import Tensor

from seqtrain.checkpoint.contents import Checkpoint
from seqtrain.data.dictionary import SPECIAL_SYMBOLS
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.model.transformer import Transformer

logger = logging.getLogger(__name__)


def with_inherited_tokenizers(vocabulary: Vocabulary, stored: Vocabulary) -> Vocabulary:
    """Data that does not say how it was tokenised is taken to be tokenised as the model's was."""
    if (vocabulary.source_tokenizer, vocabulary.target_tokenizer) != (Tokenizer(), Tokenizer()):
        return vocabulary
    return replace(
        vocabulary,
        source_tokenizer=stored.source_tokenizer,
        target_tokenizer=stored.target_tokenizer,
    )


def carried_over(
    checkpoint: Checkpoint, model: Transformer, vocabulary: Vocabulary
) -> dict[str, Tensor]:
    """The checkpoint's weights for a new vocabulary: new tokens keep the model's fresh rows."""
    assert checkpoint.vocabulary is not None
    state = dict(checkpoint.model)
    for side, keys in (
        ("source", ["encoder.embed_tokens.weight"]),
        ("target", ["decoder.embed_tokens.weight", "decoder.output_projection.weight"]),
    ):
        old, new = getattr(checkpoint.vocabulary, side), getattr(vocabulary, side)
        rows = [row for row, symbol in enumerate(new.symbols) if symbol in old]
        old_rows = [old.index(new.symbols[row]) for row in rows]
        for key in keys:
            table = model.get_parameter(key).detach().clone()
            if table.shape[1] == state[key].shape[1]:  # otherwise loading names the mismatch
                table[rows] = state[key][old_rows]
                state[key] = table
        old_words, new_words = ({*SPECIAL_SYMBOLS, *each.words} for each in (old, new))
        logger.info(
            "%s vocabulary: %d tokens keep their rows, %d are new, %d are dropped",
            *(side, len(old_words & new_words)),
            *(len(new_words - old_words), len(old_words - new_words)),
        )
    return state
