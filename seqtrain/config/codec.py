"""How raw text becomes tokens."""

from dataclasses import dataclass
from typing import Literal

from seqtrain.config.options import Options, flag_of, option
from seqtrain.errors import InputError


@dataclass(kw_only=True)
class CodecOptions(Options):
    """Tokenisation."""

    tokenizer: Literal["moses", "space"] | None = option(
        None, "word tokeniser, applied before subwords"
    )
    moses_no_dash_splits: bool = option(False, "keep hyphenated words whole")
    moses_no_escape: bool = option(False, "leave quotes, & and brackets unescaped")
    bpe: Literal["sentencepiece", "subword_nmt"] | None = option(
        None, "kind of subwords; implied by the file given for them"
    )
    sentencepiece_model: str | None = option(None, "SentencePiece model to apply", metavar="FILE")
    bpe_codes: str | None = option(None, "subword-nmt codes to apply", metavar="FILE")
    bpe_separator: str = option("@@", "subword-nmt's mark of an unfinished word")

    @property
    def subword_kind(self) -> str | None:
        if self.sentencepiece_model:
            return "sentencepiece"
        return "subword_nmt" if self.bpe_codes else self.bpe

    def check(self) -> None:
        if self.sentencepiece_model and self.bpe_codes:
            raise InputError("--sentencepiece-model and --bpe-codes exclude each other.")
        if self.bpe not in (None, self.subword_kind):
            flag = "--bpe-codes" if self.bpe_codes else "--sentencepiece-model"
            raise InputError(f"{flag} does not go with --bpe {self.bpe}.", "Leave --bpe out.")
        if "bpe_separator" in self.given and not self.bpe_codes:
            raise InputError("--bpe-separator needs --bpe-codes.")
        for name in ("moses_no_dash_splits", "moses_no_escape"):
            if getattr(self, name) and self.tokenizer != "moses":
                raise InputError(f"{flag_of(name)} needs --tokenizer moses.")


@dataclass(kw_only=True)
class SubwordSamplingOptions(Options):
    """Subword sampling."""

    sentencepiece_enable_sampling: bool = option(
        False, "split the training text into subwords anew each epoch", aliases=["--spm-sampling"]
    )
    sentencepiece_alpha: float | None = option(
        None,
        "BPE: chance of skipping a merge (default 0.1); unigram: exponent on the probabilities, "
        "lower for more variety (default 0.2). Implies sampling",
        aliases=["--spm-alpha"],
        at_least=0,
    )

    @property
    def samples_subwords(self) -> bool:
        return self.sentencepiece_enable_sampling or self.sentencepiece_alpha is not None
