"""How translations are scored, on their own and during training."""

from dataclasses import dataclass
from typing import Any, Literal

from seqtrain.config import values
from seqtrain.config.options import Options, declarations, flag_of, option
from seqtrain.config.parser import build, word_reader
from seqtrain.config.search import SearchOptions
from seqtrain.errors import InputError

BleuTokenizer = Literal["13a", "none", "intl", "char", "zh", "ja-mecab", "ko-mecab"]


@dataclass(kw_only=True)
class BleuOptions(Options):
    """BLEU."""

    sacrebleu_tokenizer: BleuTokenizer | None = option(
        None,
        "how sacreBLEU splits words; by default chosen by the target language",
        aliases=["--tokenize"],
    )
    sacrebleu_lowercase: bool = option(False, "ignore case in BLEU", aliases=["--ignore-case"])


@dataclass(kw_only=True)
class EvalBleuOptions(BleuOptions):
    """BLEU during training."""

    eval_bleu: bool = option(False, "translate the validation set and report its BLEU")
    eval_bleu_args: dict[str, Any] = option(
        {},
        """search flags for --eval-bleu, such as '{"beam": 4, "lenpen": 0.6}'""",
        parse=values.mapping,
        metavar="JSON",
    )
    eval_bleu_detok: Literal["space", "moses"] = option("space", "detokenise before scoring")
    eval_bleu_detok_args: dict[str, Any] = option(
        {},
        """settings of the detokeniser, such as '{"target_lang": "de"}'""",
        parse=values.mapping,
        metavar="JSON",
    )
    eval_bleu_remove_bpe: str | None = option(
        None,
        "join subwords before scoring, as generate's --remove-bpe; "
        "data with a SentencePiece model needs no flag",
        bare="@@ ",
        metavar="SYMBOL",
    )
    eval_tokenized_bleu: bool = option(False, "the same as --sacrebleu-tokenizer none")
    eval_bleu_print_samples: bool = option(False, "log a few translations at each validation")

    def check(self) -> None:
        self.eval_bleu_search()
        if self.eval_tokenized_bleu and self.sacrebleu_tokenizer not in (None, "none"):
            raise InputError(
                "--eval-tokenized-bleu and --sacrebleu-tokenizer contradict each other."
            )
        for declaration in declarations(EvalBleuOptions):
            name = declaration.name
            chosen = name in self.given and getattr(self, name) != declaration.default
            # --no-eval-bleu may switch off what a configuration file has set up.
            if chosen and not self.eval_bleu and "eval_bleu" not in self.given:
                raise InputError(f"{flag_of(name)} does nothing without --eval-bleu.")

    def eval_bleu_search(self) -> SearchOptions:
        readers = {d.name: word_reader(d) for d in declarations(SearchOptions)}
        given = {}
        for key, value in self.eval_bleu_args.items():
            name = str(key).replace("-", "_")
            if name not in readers:
                raise InputError(
                    f"--eval-bleu-args has no setting {key!r}.",
                    f"Choose among {', '.join(readers)}.",
                )
            try:
                given[name] = readers[name](str(value))
            except ValueError as error:
                raise InputError(f"--eval-bleu-args, {key}: {error}, found {value!r}.") from None
        return build(SearchOptions, given)
