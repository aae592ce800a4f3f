"""What `score` reads."""

from dataclasses import dataclass

from seqtrain.config.bleu import BleuOptions
from seqtrain.config.options import REQUIRED, option
from seqtrain.errors import InputError


@dataclass(kw_only=True)
class ScoreSettings(BleuOptions):
    """Score translations with sacreBLEU's BLEU and chrF."""

    sys: list[str] = option(
        ["-"],
        "translations, one a line; - is standard input. "
        "Each further file is tested for significance against the first",
        aliases=["-s"],
        metavar="FILE",
    )
    ref: list[str] = option(
        REQUIRED, "references, one a line; one file or several", aliases=["-r"], metavar="FILE"
    )
    target_lang: str | None = option(
        None,
        "language of the text, which picks the tokeniser; by default the suffix of --ref",
        aliases=["-t"],
        metavar="LANG",
    )
    order: int = option(4, "longest n-gram of BLEU", aliases=["-o"], at_least=1, at_most=20)
    sentence_bleu: bool = option(False, "print each line's BLEU in place of the corpus's scores")
    resamples: int = option(1000, "bootstrap samples of the significance test", at_least=100)
    json: bool = option(False, "print the scores as JSON Lines")
    sacrebleu: bool = option(False, "accepted for fairseq's sake; scoring is always sacreBLEU's")

    def check(self) -> None:
        if [*self.sys, *self.ref].count("-") > 1:
            raise InputError("standard input can serve only one of --sys and --ref.")
        if self.sentence_bleu and len(self.sys) > 1:
            raise InputError("--sentence-bleu takes one --sys file.")
