"""Training straight from text: the data directory is prepared once, and cached."""

import dataclasses
import logging
import tempfile
from pathlib import Path
from typing import Any

from seqtrain.checkpoint.contents import Checkpoint
from seqtrain.config.data import TokenizerOptions
from seqtrain.config.options import declarations
from seqtrain.config.preprocess import DictionaryOptions, PreprocessSettings
from seqtrain.config.train import TrainSettings
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import InputError
from seqtrain.preprocess.prepare import cached_directory
from seqtrain.preprocess.selection import inputs_by_subset, reading_for

logger = logging.getLogger(__name__)


def count_pairs(settings: TrainSettings) -> int:
    corpus = PreprocessSettings.from_dict({**vars(settings), "dataset_impl": "mmap"})
    corpus.check()
    inputs, reading = inputs_by_subset(corpus)["train"], reading_for(corpus)
    if corpus.removes("malformed"):
        reading.remove_malformed = lambda *_: None  # preparing the text reports them
    return sum(len(block.lines) for source in inputs for block in source.blocks(reading))


def prepare_text(settings: TrainSettings, base: Checkpoint | None) -> str:
    """The data directory. A model to fine-tune lends it what the flags do not ask for anew."""
    if not (settings.validpref or settings.valid_size or settings.disable_validation):
        raise InputError(
            "there is no text to validate on.",
            "Name it with --validpref, hold out pairs with --valid-size 1000, "
            "or pass --disable-validation.",
        )
    inherited = base.vocabulary if base else None
    if inherited is None:
        if base and not (settings.srcdict and (settings.tgtdict or settings.joined_dictionary)):
            # A new dictionary of the same size would load, and every row would be another word's.
            raise InputError(
                "this checkpoint comes from fairseq, and holds no dictionaries for the text.",
                "Give those it was trained with, as --srcdict and --tgtdict.",
                settings.starts_from,
            )
        return str(cached_directory(settings))
    changes: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        if leaves_tokeniser_open(settings):
            changes |= _tokenizer_flags(inherited.source_tokenizer, Path(folder))
            if not _chooses(settings, DictionaryOptions):
                logger.info("the text gets the checkpoint's tokeniser and dictionaries")
                changes |= _dictionary_flags(inherited, Path(folder))
        return str(cached_directory(dataclasses.replace(settings, **changes)))


def leaves_tokeniser_open(settings: TrainSettings) -> bool:
    return not _chooses(settings, TokenizerOptions) and "spm_vocab_size" not in settings.given


def _chooses(settings: TrainSettings, group: type) -> bool:
    return any(declaration.name in settings.given for declaration in declarations(group))


def _dictionary_flags(vocabulary: Vocabulary, folder: Path) -> dict[str, Any]:
    vocabulary.source.save(folder / "source.txt")
    vocabulary.target.save(folder / "target.txt")
    return {"srcdict": str(folder / "source.txt"), "tgtdict": str(folder / "target.txt")}


def _tokenizer_flags(tokenizer: Tokenizer, folder: Path) -> dict[str, Any]:
    state, subwords = tokenizer.to_state(), folder / "subwords"
    flags: dict[str, Any] = {}
    if tokenizer.detokenizes:
        flags["tokenizer"] = state["tokenizer"]
        flags["moses_no_dash_splits"] = state["dash_splits"] == "no"
        flags["moses_no_escape"] = state["escape"] == "no"
    if tokenizer.sentencepiece_model:
        subwords.write_bytes(tokenizer.sentencepiece_model)
        flags["sentencepiece_model"] = str(subwords)
    elif tokenizer.joins_subwords:
        subwords.write_text(state["codes"], encoding="utf-8")
        flags.update(bpe_codes=str(subwords), bpe_separator=state["separator"])
    return flags
