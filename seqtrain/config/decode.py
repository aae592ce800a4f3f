"""The settings of `generate`, `interactive` and `translate`."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from seqtrain.config.data import BatchOptions, DataOptions, EncodingOptions, TokenizerOptions
from seqtrain.config.declarations import REQUIRED, no_op, option
from seqtrain.config.devices import DeviceOptions, environment_asks_for_bf16
from seqtrain.config.fairseq import InferenceNoOpOptions
from seqtrain.config.model import UserDirOptions
from seqtrain.config.options import Options
from seqtrain.config.parser import mapping
from seqtrain.config.search import BleuOptions, SearchOptions, WerOptions
from seqtrain.errors import InputError
from seqtrain.urls import split_list

DEFAULT_MAX_TOKENS = 12_000
DEFAULT_BUFFER_LINES = 4000


@dataclass(kw_only=True)
class PathOptions(UserDirOptions, Options):
    """Model."""

    path: str = option(REQUIRED, "checkpoint or save directory; with A:B, an ensemble", path="FILE")
    model_overrides: dict[str, Any] = option(
        {},
        """settings to replace in the checkpoint, such as '{"max_source_positions": 2048}'""",
        parse=mapping,
        metavar="JSON",
    )
    fp16: bool = option(
        False, "run the model in fp16", aliases=["--memory-efficient-fp16"], excludes="bf16"
    )
    bf16: bool = option(False, "run the model in bf16", aliases=["--memory-efficient-bf16"])

    def format(self, *, on_xla: bool) -> str:
        """Return the precision. Call this before the backend starts and hides XLA_USE_BF16."""
        if self.fp16:
            return "fp16"
        return "bf16" if self.bf16 or (on_xla and environment_asks_for_bf16()) else "fp32"

    @property
    def paths(self) -> list[str]:
        return split_list(self.path, ":")

    def check(self) -> None:
        if not all(self.paths):
            raise InputError(f"--path {self.path!r} has an empty part.", "Write FILE or FILE:FILE.")


@dataclass(kw_only=True)
class InputOptions(Options):
    """Batches."""

    max_tokens: int | None = option(
        None,
        f"most tokens in a batch (default: {DEFAULT_MAX_TOKENS} without --batch-size)",
        at_least=1,
    )
    batch_size: int | None = option(
        None, "most sentences in a batch", aliases=["--max-sentences"], at_least=1
    )
    required_batch_size_multiple: int = option(
        8,
        "round the rows of generate's batches down to a multiple of this, if they have that many",
        at_least=1,
    )
    max_source_positions: int | None = option(
        None, "longest source, end marker included, if below the model's own limit", at_least=1
    )
    max_target_positions: int | None = option(
        None, "longest reference; --max-len-b is what limits translations", at_least=1
    )
    skip_invalid_size_inputs_valid_test: bool = option(
        False, "leave over-long sentences untranslated instead of stopping"
    )
    left_pad_source: bool = no_op(True, "padding changes no result", bare=False)
    left_pad_target: bool = no_op(False, "padding changes no result", bare=True)
    num_workers: int = no_op(1, "decoding needs no loader", at_least=0)
    data_buffer_size: int = no_op(10, "decoding needs no loader", at_least=0)

    @property
    def batch_tokens(self) -> int | None:
        return self.max_tokens or (None if self.batch_size else DEFAULT_MAX_TOKENS)

    def batch_options(self) -> BatchOptions:
        return BatchOptions.from_dict({**vars(self), "max_tokens": self.batch_tokens})


@dataclass(kw_only=True)
class OutputOptions(Options):
    """Output."""

    post_process: str | None = option(
        None,
        "join subwords by deleting this mark ('@@ ' if none is given), or name a scheme such as "
        "sentencepiece. A model that knows its subwords needs no flag",
        aliases=["--remove-bpe"],
        bare="@@ ",
        metavar="SYMBOL",
    )
    keep_inference_langtok: bool = option(
        False, "start the T, H and D lines with the language token that the decoder is given"
    )
    no_progress_bar: bool = option(False, "show no progress bar on a terminal")
    log_format: Literal["tqdm", "simple", "json", "none"] | None = option(
        None, "anything but tqdm means --no-progress-bar"
    )
    log_interval: int = option(100, "no effect outside training", at_least=1)
    log_file: str | None = option(
        None, "also append the log to this file", path="FILE", output=True
    )

    @property
    def hides_progress(self) -> bool:
        return self.no_progress_bar or self.log_format not in (None, "tqdm")


_DROPOUT_MODULES = (
    "TransformerModel",  # fairseq's examples name it, though it has no dropout itself.
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "MultiheadAttention",
)


@dataclass(kw_only=True)
class RetainDropoutOptions(Options):
    """Dropout in decoding."""

    retain_dropout: bool = option(False, "keep the model's dropout on; its masks depend on --seed")
    retain_dropout_modules: list[str] = option(
        [],
        f"keep dropout only in the named modules; choose among {', '.join(_DROPOUT_MODULES[1:])}",
        metavar="NAME",
        needs="retain_dropout",
    )

    @property
    def modules_with_dropout(self) -> list[str]:
        """Parse the names. fairseq also takes one Python list, and 0.12.2 ends some in Base."""
        names = re.findall(r"\w+", " ".join(self.retain_dropout_modules))
        return [name.removesuffix("Base") for name in names] or list(_DROPOUT_MODULES)

    def check(self) -> None:
        for name in sorted({*self.modules_with_dropout} - {*_DROPOUT_MODULES}):
            raise InputError(
                f"--retain-dropout-modules names {name}, which the model lacks.",
                f"Choose among {', '.join(_DROPOUT_MODULES[1:])}.",
            )


@dataclass(kw_only=True)
class AlignmentOptions(Options):
    """Alignments."""

    print_alignment: Literal["hard", "soft"] | None = option(
        None,
        "add A lines: the source token that each token attends to most (hard, if no value is "
        "given), or all the weights. Not in translate",
        bare="hard",
    )
    replace_unk: str | None = option(
        None,
        "write the aligned source word for <unk>, or its translation if this file of word pairs "
        "has one",
        bare="",
        path="FILE",
    )


@dataclass(kw_only=True)
class DecodingOptions(
    PathOptions,
    SearchOptions,
    RetainDropoutOptions,
    AlignmentOptions,
    InputOptions,
    OutputOptions,
    TokenizerOptions,
    DataOptions,
    DeviceOptions,
    InferenceNoOpOptions,
):
    """The options that all three commands take."""


@dataclass(kw_only=True)
class GenSubsetOptions(Options):
    """Subset and scores (no effect in interactive)."""

    gen_subset: str = option("test", "subset to translate", metavar="NAME")
    num_shards: int = option(1, "split the batches into this many shards", at_least=1)
    shard_id: int = option(0, "the shard to translate, from 0", at_least=0)
    prefix_size: int = option(0, "start with this many tokens of the reference", at_least=0)
    score_reference: bool = option(False, "score the references in place of translating")
    quiet: bool = option(False, "print the scores only")
    results_path: str | None = option(None, "write to DIR/generate-SUBSET.txt", path="DIR")
    scoring: Literal["bleu", "sacrebleu", "chrf", "wer"] | None = option(
        None,
        "the score on the last line (default: sacrebleu if the model knows its subwords, "
        "else fairseq's bleu on tokens)",
    )
    sacrebleu: bool = no_op(False, "sacreBLEU is always printed")

    def check(self) -> None:
        if self.shard_id >= self.num_shards:
            raise InputError(
                f"--shard-id is {self.shard_id}, but --num-shards {self.num_shards} counts from 0 "
                f"to {self.num_shards - 1}."
            )


@dataclass(kw_only=True)
class GenerateSettings(DecodingOptions, GenSubsetOptions, BleuOptions, WerOptions):
    """Translate a subset of a data directory, in fairseq's S, T, H, D and P lines, and score it."""

    examples = """
        seqtrain generate data-bin --path run --quiet
        seqtrain generate data-bin --path run --gen-subset valid --scoring wer
    """
    common_flags = (
        "path",
        "gen_subset",
        "beam",
        "lenpen",
        "post_process",
        "scoring",
        "add_metrics",
        "quiet",
        "results_path",
    )

    def check(self) -> None:
        if self.data is None:
            raise InputError(
                "this command needs DATA, a data directory.",
                "To translate a text file, use `seqtrain translate`.",
            )
        if self.score_reference and self.prefix_size:
            raise InputError("--score-reference does not go with --prefix-size.")
        if self.score_reference and self.strategy_flags:
            raise InputError(f"--score-reference does not go with {min(self.strategy_flags)}.")
        if self.constraints:
            raise InputError(
                "a data directory holds no phrases for --constraints.",
                "Use `seqtrain interactive --constraints` or `seqtrain translate --glossary FILE`.",
            )
        if self.replace_unk is not None and self.dataset_impl != "raw":
            raise InputError(
                "--replace-unk needs the source's words, which binarised data has lost.",
                "Use --dataset-impl raw, or give the text to `seqtrain translate --replace-unk`.",
            )


@dataclass(kw_only=True)
class InteractiveSettings(DecodingOptions, EncodingOptions, GenSubsetOptions):
    """Translate lines as they come, in fairseq's S, W, H, D and P lines."""

    examples = """
        seqtrain interactive --path run
        seqtrain interactive --path run --input test.en --buffer-size 64 --nbest 5
    """
    common_flags = ("path", "input", "buffer_size", "beam", "nbest", "print_alignment")

    input: str = option("-", "text to translate; - is standard input", path="FILE")
    buffer_size: int = option(0, "lines to read before translating; 0 means 1", at_least=0)

    def check(self) -> None:
        if (self.batch_size or 1) > max(self.buffer_size, 1):
            raise InputError(
                f"--batch-size {self.batch_size} is more than the lines that are read at a time.",
                f"Add --buffer-size {self.batch_size} or more.",
            )


@dataclass(kw_only=True)
class TranslatorOptions(DecodingOptions):
    """Sentences and terms."""

    waits_for_likelier: ClassVar[bool] = True
    constraints_are_words: ClassVar[bool] = True

    split_sentences: bool | None = option(
        None,
        "translate a line sentence by sentence; --no-split-sentences never does (default: unless "
        "the model is a summariser, or was trained mostly on paragraphs)",
    )

    guard: bool = option(
        True,
        "see to it that placeholders, tags, addresses, numbers and unseen characters survive, and "
        "that nothing loops; --no-guard gives the model's best hypothesis as it is",
    )
    glossary: str | None = option(
        None,
        "terms and their translations, as a table or a TMX file. Each translation contains the "
        "translations of its sentence's terms, in any order unless --constraints says otherwise",
        path="FILE",
    )

    def check(self) -> None:
        if self.print_alignment:
            raise InputError("--print-alignment is for generate and interactive.")
        if self.constraints and not self.glossary:
            raise InputError("--constraints needs --glossary FILE here.")
        if self.glossary and (flags := self.strategy_flags - {"--constraints"}):
            raise InputError(f"--glossary and {min(flags)} exclude each other.")


@dataclass(kw_only=True)
class TranslateSettings(TranslatorOptions, EncodingOptions):
    """Translate plain text, line for line. Only a checkpoint from fairseq needs DATA."""

    examples = """
        seqtrain translate --path run -i test.en -o test.de
        echo "A dog runs." | seqtrain translate --path run
        seqtrain translate --path run -s en -t fr -i test.en  # a multilingual model
        seqtrain translate --path run -i test.en --glossary terms.tsv --beam 10
    """
    common_flags = (
        "path",
        "input",
        "output",
        "source_lang",
        "target_lang",
        "beam",
        "nbest",
        "glossary",
        "max_tokens",
        "cpu",
    )

    input: str = option("-", "text to translate; - is standard input", aliases=["-i"], path="FILE")
    output: str = option(
        "-", "where to write; - is standard output", aliases=["-o"], path="FILE", output=True
    )
    output_format: Literal["text", "jsonl"] | None = option(
        None, "jsonl gives the n best with their scores (default: jsonl if --nbest is above 1)"
    )
    buffer_size: int | None = option(
        None,
        "lines that are read, sorted by length and translated together "
        f"(default: {DEFAULT_BUFFER_LINES}, or 1 from a terminal)",
        at_least=1,
    )
    quiet: bool = option(False, "report no progress")

    def check(self) -> None:
        if not (self.input and self.output):
            raise InputError("--input or --output is empty.", "Name a file, or - for a pipe.")
        if self.keep_inference_langtok:
            raise InputError("--keep-inference-langtok is for generate and interactive.")
        if self.output_format == "text" and self.nbest > 1:
            raise InputError(
                f"--output-format text has one line for each input line, not --nbest {self.nbest}.",
                "Use --output-format jsonl.",
            )
