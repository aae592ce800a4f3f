"""Options for checkpoints: saving, resuming, averaging and exporting."""

from dataclasses import dataclass
from typing import Literal

from seqtrain.config.conditions import any_of, choice, flag_of
from seqtrain.config.data import LanguageOptions, TokenizerOptions
from seqtrain.config.declarations import REQUIRED, option
from seqtrain.config.effects import Effect
from seqtrain.config.options import Options
from seqtrain.errors import InputError

LAST = "checkpoint_last.pt"
RESETS = ("reset_optimizer", "reset_lr_scheduler", "reset_meters", "reset_dataloader")


@dataclass(kw_only=True)
class StartOptions(Options):
    """Where a job starts."""

    affects = Effect.IDENTITY

    restore_file: str = option(
        LAST, "checkpoint to resume from; the default is the one in --save-dir", path="FILE"
    )
    finetune_from_model: str | None = option(
        None,
        "start from these weights, unless --save-dir holds a checkpoint",
        path="FILE",
        excludes=("restore_file", *RESETS),
        advice="--finetune-from-model resets everything but the weights. To reset less, use "
        "--restore-file with the --reset-* flags.",
    )
    reset_optimizer: bool = option(
        False, "drop the restored optimiser state, update count, schedule and best score"
    )
    reset_lr_scheduler: bool = option(False, "drop the restored schedule state")
    reset_meters: bool = option(False, "drop the restored meters and best score")
    reset_dataloader: bool = option(False, "start at epoch 1, not at the restored position")


@dataclass(kw_only=True)
class BestCheckpointOptions(Options):
    """The best checkpoint."""

    affects = Effect.NONE

    best_checkpoint_metric: str = option(
        "loss",
        "validation metric that picks the best checkpoint",
        metavar="NAME",
        affects=Effect.RANKING,
    )
    maximize_best_checkpoint_metric: bool = option(
        False, "a larger value of the metric is better", affects=Effect.RANKING
    )
    keep_best_checkpoints: int = option(
        -1, "keep the N best as checkpoint.best_METRIC_X.pt", at_least=-1
    )


@dataclass(kw_only=True)
class CheckpointOptions(StartOptions, BestCheckpointOptions):
    """Checkpoints."""

    affects = Effect.NONE

    save_dir: str = option("checkpoints", "directory or URL for checkpoints", path="DIR")
    save_interval: int = option(1, "save every N epochs", at_least=1)
    save_interval_updates: int = option(0, "also validate and save every N updates", at_least=0)
    save_interval_minutes: float = option(
        0.0, "also save when the last save is this many minutes old", at_least=0
    )
    no_save: bool = option(False, "write no checkpoints")
    no_epoch_checkpoints: bool = option(False, "write no checkpointE.pt")
    no_last_checkpoints: bool = option(False, f"write no {LAST}")
    no_save_optimizer_state: bool = option(False, "leave the optimiser state out of checkpoints")
    keep_last_epochs: int = option(-1, "keep only the last N checkpointE.pt", at_least=-1)
    keep_interval_updates: int = option(-1, "keep only the last N checkpoint_E_U.pt", at_least=-1)
    keep_interval_updates_pattern: int = option(
        -1, "always keep each checkpoint_E_U.pt whose U is a multiple of N", at_least=-1
    )

    def check(self) -> None:
        if not self.save_dir:
            raise InputError("--save-dir is empty.", "Name a directory, or pass --no-save.")


@dataclass(kw_only=True)
class AverageSettings(Options):
    """Average checkpoints.

    The output holds the mean of the weights, and the rest of the first or newest input.
    """

    examples = """
        seqtrain average --inputs run --num-epoch-checkpoints 5 --output average.pt
        seqtrain average --inputs a.pt b.pt --output average.pt
    """
    common_flags = (
        "inputs",
        "output",
        "num_epoch_checkpoints",
        "num_update_checkpoints",
        "num_best_checkpoints",
    )

    inputs: list[str] = option(
        REQUIRED,
        "checkpoints to average, or one save directory with --num-*-checkpoints",
        path="FILE",
    )
    output: str = option(REQUIRED, "file to write the average to", path="FILE", output=True)
    ema: bool = option(False, "average the inputs' moving averages, which --store-ema keeps")
    num_epoch_checkpoints: int | None = option(
        None,
        "take the last N checkpointE.pt",
        at_least=1,
        excludes=("num_update_checkpoints", "num_best_checkpoints"),
    )
    num_update_checkpoints: int | None = option(
        None, "take the last N checkpoint_E_U.pt", at_least=1, excludes="num_best_checkpoints"
    )
    num_best_checkpoints: int | None = option(
        None, "take the N best checkpoint.best_METRIC_X.pt", at_least=1
    )
    checkpoint_upper_bound: int | None = option(
        None,
        "use no checkpoint beyond this epoch or update",
        at_least=1,
        needs=any_of("num_epoch_checkpoints", "num_update_checkpoints"),
    )

    def check(self) -> None:
        counts = self.num_epoch_checkpoints, self.num_update_checkpoints, self.num_best_checkpoints
        if any(counts) and len(self.inputs) > 1:
            raise InputError("with --num-*-checkpoints, --inputs is one save directory.")


@dataclass(kw_only=True)
class ExportSettings(LanguageOptions, TokenizerOptions):
    """Export a model for another runtime."""

    examples = """
        seqtrain export --path run --format ctranslate2 --quantization int8 -o ct2
        seqtrain export --path run --format hf -o model-hf
        seqtrain export --path run --format fairseq -o model.pt
    """
    common_flags = ("path", "format", "output", "quantization", "overwrite")

    path: str = option(REQUIRED, "checkpoint or save directory to export", path="FILE")
    format: Literal["fairseq", "ctranslate2", "hf"] = option(
        REQUIRED, "a checkpoint for fairseq, or a folder for CTranslate2 or for transformers"
    )
    output: str = option(
        REQUIRED, "file or folder to write", aliases=["-o"], path="PATH", output=True
    )
    quantization: Literal["float32", "float16", "int8"] = option(
        "float32", "how CTranslate2's weights are stored", needs=choice("format", "ctranslate2")
    )
    data: str | None = option(
        None, "data directory; only a checkpoint from fairseq needs it", path="DIR"
    )
    fixed_dictionary: str | None = option(
        None, "with --data, the dictionary of all languages", path="FILE", needs="data"
    )
    lang_dict: str | None = option(
        None,
        "with --data, a multilingual checkpoint's list of languages",
        path="FILE",
        needs="data",
    )
    task: Literal["translation"] | None = option(
        None, "export a checkpoint from one of fairseq's other tasks as if it came from this task"
    )
    overwrite: bool = option(False, "replace an earlier export", aliases=["--force"])

    def check(self) -> None:
        if not self.output:
            raise InputError("--output is empty.", "Name the file or folder to write.")
        if (self.source_lang or self.target_lang) and not self.data:
            raise InputError("--source-lang and --target-lang choose the direction of --data.")
        for name in sorted(self.given & {"data", *TokenizerOptions().to_dict()}):
            if self.format == "fairseq":
                raise InputError(f"a fairseq checkpoint has no place for {flag_of(name)}.")
