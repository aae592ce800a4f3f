"""Options for turning text into a data directory."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from seqtrain.config.conditions import flag_of
from seqtrain.config.data import DatasetFormat, EncodingOptions, LanguageOptions, TokenizerOptions
from seqtrain.config.declarations import no_op, option
from seqtrain.config.effects import Effect
from seqtrain.config.fairseq import PreprocessNoOpOptions
from seqtrain.config.finetune import VocabularyOptions
from seqtrain.config.model import PositionLimits
from seqtrain.config.multilingual import LanguagePairOptions
from seqtrain.config.options import Options
from seqtrain.errors import InputError

CorpusFormat = Literal[
    "paired", "tsv", "csv", "jsonl", "parquet", "xlsx", "tmx", "xliff", "sgml", "wmt"
]
Problem = Literal["blank", "duplicate", "copied", "ratio", "shifted", "overlap", "malformed"]
HELD_OUT = "held-out"
"""The overlap with pairs that seqtrain itself holds out. Flags treat it as `overlap`."""
ROOM_FOR_MARKERS = 4
"""The positions that a held-out sentence leaves for its end marker and its tags."""
UNSET_VARIABLE = "Check for a shell variable that is not set."

_FOR_ONE_PAIR = (
    "source_lang",
    "target_lang",
    "only_source",
    "columns",
    "spm_per_language",
    "target_sentencepiece_model",
    "target_bpe_codes",
)
_RESERVED_SYMBOL = re.compile(r"<s>|</s>|<pad>|<unk>|<0x[0-9A-F]{2}>")


def _as_utf8(word: str) -> str:
    """Under an ASCII locale, Python leaves the other bytes of a command line undecoded."""
    return word.encode(errors="surrogateescape").decode(errors="replace")


@dataclass(kw_only=True)
class FormatOptions(EncodingOptions):
    """Format of the parallel text."""

    affects = Effect.PREPARATION

    corpus_format: CorpusFormat | None = option(
        None, "the corpus's format, if its file name does not show it"
    )
    columns: list[str] = option(
        [],
        "source and target column (name, or number from 1), JSON keys or the file's languages",
        nargs=2,
        parse=_as_utf8,
        metavar=("SRC", "TGT"),
    )
    header: bool | None = option(
        None, "whether tables start with a header row (default: if it names the columns)", bare=True
    )
    quoting: bool | None = option(
        None,
        "whether quotes around a TSV field are quoting, as spreadsheets write, or part of the text",
        bare=True,
    )


@dataclass(kw_only=True)
class CorpusOptions(FormatOptions):
    """Parallel text."""

    affects = Effect.PREPARATION

    # The text is compared by its content, not by these paths.
    trainpref: list[str] = option(
        [],
        "training text: a prefix P of the files P.SRC and P.TGT, two files as SRC=FILE TGT=FILE, "
        "a folder as FLORES has, or a TSV, CSV, JSON, Parquet, xlsx, TMX, XLIFF, WMT or zip file,"
        " by path or URL. Several are joined",
        path="P",
        affects=Effect.NONE,
        replaces=["data", "old_text_rules"],
    )
    validpref: list[str] = option(
        [],
        "validation text; several, or P1,P2, give valid, valid1, ...",
        path="P",
        affects=Effect.NONE,
    )
    testpref: list[str] = option(
        [], "test text; several, or P1,P2, give test, test1, ...", path="P", affects=Effect.NONE
    )
    valid_size: int = option(
        0,
        "hold out this many pairs of the first corpus for validation",
        at_least=0,
        needs="trainpref",
        excludes="validpref",
    )
    valid_share: float = option(
        1.0,
        "hold out fewer than --valid-size where that is more than this share of the pairs",
        above=0,
        at_most=1,
        needs="valid_size",
    )
    test_size: int = option(
        0,
        "hold out this many pairs of the first corpus for testing",
        at_least=0,
        needs="trainpref",
        excludes="testpref",
    )
    no_language_check: bool = option(
        False, "take the sides as they are given, even if their text looks swapped"
    )
    old_text_rules: bool = option(
        False,
        "read, hold out and filter the text as runs up to format version 2 did",
        needs="trainpref",
        internal=True,
    )
    workers: int = option(
        1, "processes that tokenize a large corpus", at_least=1, affects=Effect.NONE
    )

    @property
    def text_by_split(self) -> dict[str, list[str]]:
        named = {"train": self.trainpref, "valid": self.validpref, "test": self.testpref}
        return {split: words for split, words in named.items() if words}

    def check(self) -> None:
        for name in ("trainpref", "validpref", "testpref"):
            if not all(word.strip(",") for word in getattr(self, name)):
                raise InputError(f"--{name} has an empty name.", UNSET_VARIABLE)


@dataclass(kw_only=True)
class DictionaryOptions(Options):
    """Dictionaries."""

    affects = Effect.PREPARATION

    spm_vocab_size: int | None = option(
        None,
        "learn a SentencePiece model with this many pieces, besides its 256 bytes",
        above=4,
        at_most=10_000_000,
        excludes=(
            "sentencepiece_model",
            "bpe_codes",
            "gpt2_vocab_bpe",
            "srcdict",
            "tgtdict",
            "grow_vocabulary",
            "new_pieces_for",
            "trim_vocabulary",
        ),
        advice="--spm-vocab-size learns new subwords and builds their dictionary. To keep existing "
        "ones, leave it out, and name their --sentencepiece-model.",
    )
    spm_model_type: Literal["bpe", "unigram"] = option(
        "bpe", "kind of model to learn", needs="spm_vocab_size"
    )
    spm_sample_size: int = option(
        1_000_000,
        "most sentences to learn the model from, drawn evenly",
        at_least=2,
        needs="spm_vocab_size",
    )
    spm_normalization: Literal["nfc", "identity", "nmt_nfkc", "nmt_nfkc_cf"] = option(
        "nfc",
        "how the model normalises text besides white space: nfc composes accents, identity "
        "changes nothing, nmt_nfkc also rewrites forms such as full-width ones, and nmt_nfkc_cf "
        "also lowers case",
        needs="spm_vocab_size",
    )
    no_spm_byte_fallback: bool = option(
        False,
        "a character without a piece is unknown, instead of being spelled in bytes",
        needs="spm_vocab_size",
    )
    spm_symbols: list[str] = option(
        [],
        "symbols that are always one piece, such as tags and placeholders",
        aliases=["--spm-user-defined-symbols"],
        nargs="+",
        parse=_as_utf8,
        metavar="SYMBOL",
        needs="spm_vocab_size",
    )
    spm_per_language: bool = option(
        False, "learn a model for each language, not a joint one", needs="spm_vocab_size"
    )
    joined_dictionary: bool = option(False, "one dictionary for both languages")
    srcdict: str | None = option(None, "source dictionary to reuse", path="FILE")
    tgtdict: str | None = option(None, "target dictionary to reuse", path="FILE")
    thresholdsrc: int = option(0, "source tokens rarer than this are unknown")
    thresholdtgt: int = option(0, "target tokens rarer than this are unknown")
    nwordssrc: int = option(-1, "most entries of the source dictionary; -1 for no limit")
    nwordstgt: int = option(-1, "most entries of the target dictionary; -1 for no limit")
    padding_factor: int = option(
        8, "pad dictionaries to a multiple of this size", at_least=0, at_most=100_000
    )

    @property
    def joins_dictionaries(self) -> bool:
        learns_joint_model = self.spm_vocab_size is not None and not self.spm_per_language
        return self.joined_dictionary or learns_joint_model

    def check(self) -> None:
        for symbol in self.spm_symbols:
            if not re.fullmatch(r"[^\s\u2581\ufeff]+", symbol):
                raise InputError(
                    f"--spm-symbols has {symbol!r}, but a symbol cannot be empty, or hold white "
                    "space, U+2581 or U+FEFF.",
                    "Give each symbol as an argument of its own.",
                )
            if _RESERVED_SYMBOL.fullmatch(symbol) or self.spm_symbols.count(symbol) > 1:
                problem = f"--spm-symbols has {symbol!r}, which is a piece already."
                raise InputError(problem, "Leave it out.")
        if self.joined_dictionary and self.srcdict and self.tgtdict:
            raise InputError("--joined-dictionary takes one of --srcdict and --tgtdict, not both.")


@dataclass(kw_only=True)
class FilterOptions(Options):
    """Filters for the training text."""

    affects = Effect.PREPARATION

    remove: list[Literal[Problem, "all"]] = option(
        [],
        "leave out the pairs with these problems; they are written to removed.tsv",
        needs="trainpref",
    )
    max_length_ratio: float = option(
        3.0,
        "a pair's length ratio counts as extreme when it is this many times above or below the "
        "corpus's median",
        above=1,
    )

    def removes(self, problem: str) -> bool:
        return self.filter_of(problem) in self.remove or "all" in self.remove

    @staticmethod
    def filter_of(problem: str) -> str:
        return "overlap" if problem == HELD_OUT else problem


@dataclass(kw_only=True)
class KeepOptions(Options):
    """Pairs that train leaves out by default."""

    affects = Effect.PREPARATION

    keep: list[Literal["blank", "shifted", "overlap", "all"]] = option(
        [], "keep the pairs with these problems, unless --remove names them", needs="trainpref"
    )


@dataclass(kw_only=True)
class PreparationOptions(
    CorpusOptions, DictionaryOptions, VocabularyOptions, FilterOptions, TokenizerOptions
):
    """Everything that shapes a data directory, besides its languages."""

    def check(self) -> None:
        if self.spm_vocab_size and self.bpe not in (None, "sentencepiece"):
            problem = f"--spm-vocab-size learns subwords, so --bpe {self.bpe} cannot be applied."
            raise InputError(problem, "Leave out one of them.")


@dataclass(kw_only=True)
class CacheOptions(Options):
    """Cache of prepared text."""

    affects = Effect.NONE

    data_cache: str | None = option(
        None,
        "where data prepared from --trainpref is kept "
        "(default: $SEQTRAIN_DATA_CACHE or ~/.cache/seqtrain/data)",
        path="DIR",
    )


@dataclass(kw_only=True)
class DestinationOptions(Options):
    """Output."""

    destdir: str = option("data-bin", "data directory to write", path="DIR")
    dataset_impl: DatasetFormat = option("mmap", "format of the data files")
    only_source: bool = option(False, "there is no target text")
    dict_only: bool = option(False, "write just the dictionaries")
    seed: int = option(1, "decides which pairs are held out", at_least=0, at_most=math.inf)
    no_progress_bar: bool = option(False, "show no progress bar on a terminal")
    task: Literal["translation"] = no_op("translation", "all tasks read the same files")
    cpu: bool = no_op(False, "preprocessing always runs on the CPU")


@dataclass(kw_only=True)
class PreprocessSettings(
    LanguageOptions,
    LanguagePairOptions,
    PreparationOptions,
    DestinationOptions,
    PreprocessNoOpOptions,
):
    """Turn parallel text into a data directory, and report on its quality."""

    examples = """
        seqtrain preprocess --trainpref corpus/train --validpref corpus/valid \\
            -s en -t de --spm-vocab-size 8000 --destdir data-bin
    """
    common_flags = (
        "trainpref",
        "validpref",
        "testpref",
        "source_lang",
        "target_lang",
        "destdir",
        "spm_vocab_size",
        "joined_dictionary",
        "workers",
    )

    @property
    def joins_dictionaries(self) -> bool:
        return bool(self.lang_pairs) or super().joins_dictionaries

    @property
    def length_limits(self) -> list[int]:
        """The most tokens of a held-out source and target."""
        return [PositionLimits().max_source_positions - ROOM_FOR_MARKERS] * 2

    def removes_by_default(self, problem: str) -> bool:
        """`preprocess` writes fairseq's bytes, but fairseq holds nothing out."""
        return problem == HELD_OUT

    def flag_that_keeps(self, problem: str) -> str | None:
        return None

    @property
    def languages(self) -> list[str | None]:
        """The languages whose files are written."""
        return [self.source_lang] if self.only_source else [self.source_lang, self.target_lang]

    def check(self) -> None:
        for name in _FOR_ONE_PAIR if self.lang_pairs else ():
            if getattr(self, name):
                raise InputError(f"{flag_of(name)} does not go with --lang-pairs.", "Leave it out.")
        one_pair = self.source_lang or "", self.target_lang or ""
        for source, target in self.directions or [one_pair]:
            if not self.only_source and not (source and target):
                raise InputError("the languages are missing.", "Name them, as in: -s en -t de")
            if not self.only_source and source == target:
                raise InputError(
                    f"source and target are both {source}, so their files would clash.",
                    "Give them different names, as in: -s src -t tgt",
                )
        if not (self.trainpref or self.validpref or self.testpref or self.dict_only):
            raise InputError("there is no text to read.", "Name it with --trainpref.")
        if not self.destdir:
            raise InputError("--destdir is empty.", UNSET_VARIABLE)
        if "://" in self.destdir:
            raise InputError("--destdir must be a local folder.", "Upload it afterwards.")
        if self.columns and self.columns[0] == self.columns[1]:
            raise InputError("--columns names one column twice.", "Name source, then target.")
        if self.adapts_vocabulary and not self.trainpref:
            raise InputError("a vocabulary grows or is trimmed for --trainpref, which is missing.")


@dataclass(kw_only=True)
class TrainingTextSettings(PreprocessSettings, KeepOptions):
    """How `train` prepares text. It leaves out what would corrupt the model or its score."""

    job_limits: list[int] | None = None
    """The job's own length limits, if it holds out pairs."""

    @property
    def length_limits(self) -> list[int]:
        return self.job_limits or super().length_limits

    def removes_by_default(self, problem: str) -> bool:
        name = self.filter_of(problem)
        is_kept = self.old_text_rules or name in self.keep or "all" in self.keep
        return name in ("blank", "shifted", "overlap") and not is_kept

    def flag_that_keeps(self, problem: str) -> str | None:
        return f"--keep {self.filter_of(problem)}"
