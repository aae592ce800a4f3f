"""The settings of `train`, `validate` and `demo`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from seqtrain.config.checkpoint import CheckpointOptions
from seqtrain.config.data import (
    BatchOptions,
    DataOptions,
    SubwordSamplingOptions,
    TokenizerOptions,
    ValidBatchOptions,
)
from seqtrain.config.decode import PathOptions
from seqtrain.config.devices import DeviceOptions, DistributedOptions, SpeedOptions
from seqtrain.config.fairseq import InferenceNoOpOptions, NoOpOptions
from seqtrain.config.finetune import LoraOptions, NewTokenOptions
from seqtrain.config.metrics import (
    ACCURACY,
    SCORES,
    VALIDATION_METRICS,
    BasicLogOptions,
    GateOptions,
    LogOptions,
)
from seqtrain.config.model import ModelOptions, ParameterOptions, UserDirOptions
from seqtrain.config.multilingual import MULTILINGUAL_TASK, MixingOptions
from seqtrain.config.optim import CROSS_ENTROPIES, CriterionOptions, OptimOptions
from seqtrain.config.options import Options, flag_of, names_in, option
from seqtrain.config.preprocess import CacheOptions, PreparationOptions
from seqtrain.config.recipes import RecipeName
from seqtrain.config.search import EvalBleuOptions
from seqtrain.errors import InputError


@dataclass(kw_only=True)
class ProbeOptions(Options):
    """Probes, which `seqtrain check` uses."""

    stop_at_update: int | None = option(
        None,
        "save and stop once this many updates are made; unlike --max-update, it leaves the"
        " schedule alone and adds no validation",
        at_least=0,
    )
    probe_layers: int | None = option(
        None,
        "write summaries of this update's batch, weights, layer outputs and gradients"
        " to SAVE_DIR/layers.json",
        at_least=1,
        metavar="UPDATE",
    )


@dataclass(kw_only=True)
class JobOptions(UserDirOptions, Options):
    """The job."""

    recipe: RecipeName | None = option(
        None,
        "built-in settings that flags override; without --optimizer, --lr and --lr-scheduler, "
        "it is finetune for a trained model, or else auto, which sizes itself",
    )
    config: str | None = option(None, "TOML file of settings that flags override", metavar="FILE")
    seed: int = option(1, "decides initial weights, batch order and dropout", at_least=0)
    train_subset: str = option("train", "subset to train on", metavar="NAME")
    keep_vocabulary: bool = option(
        False, "when fine-tuning, keep the checkpoint's dictionaries and map the data into them"
    )


@dataclass(kw_only=True)
class ValidSubsetOptions(Options):
    """Validation subsets."""

    valid_subset: str = option("valid", "subsets to validate on", metavar="NAME[,NAME...]")
    combine_valid_subsets: bool = option(
        False, "validate on valid, valid1, ... as one subset", aliases=["--combine-val"]
    )
    ignore_unused_valid_subsets: bool = option(False, "do not object to an unused valid1")


@dataclass(kw_only=True)
class ValidationOptions(ValidSubsetOptions, ValidBatchOptions, EvalBleuOptions):
    """When to validate."""

    validate_interval: int = option(1, "validate every N epochs", at_least=1)
    validate_interval_updates: int = option(0, "also validate every N updates", at_least=0)
    validate_after_updates: int = option(0, "do not validate before this update", at_least=0)
    validate_at_start: bool = option(
        False, "validate before the first update too; that model is the best until one beats it"
    )
    disable_validation: bool = option(False, "never validate")


@dataclass(kw_only=True)
class TrainDataOptions(
    DataOptions, MixingOptions, PreparationOptions, CacheOptions, SubwordSamplingOptions
):
    """The data: a directory, or text and how to prepare it."""

    @property
    def as_fairseq(self) -> bool:
        return self.task == MULTILINGUAL_TASK and not self.trainpref

    def check(self) -> None:
        if bool(self.data) == bool(self.trainpref):
            raise InputError(
                "training needs either a data directory or --trainpref.",
                "As in: seqtrain train data-bin, or: seqtrain train --trainpref train "
                "--validpref valid -s en -t de",
            )
        # With a data directory, a tokenizer's flags tell the checkpoint how its text was split.
        text_only = names_in(PreparationOptions, CacheOptions) - names_in(TokenizerOptions)
        if self.data and (given := self.given & text_only):
            raise InputError(
                f"{flag_of(min(given))} shapes text that --trainpref names, but the data "
                "directory is prepared already.",
                "Give the flag to `seqtrain preprocess`.",
            )
        if self.mixes_corpora and self.upsample_primary > 1:
            raise InputError(
                "--upsample-primary does not go with --corpus-weights or --corpus-tags.",
                "Give it as the first of --corpus-weights.",
            )


_EXAMPLES = """\
examples:
  seqtrain train --trainpref corpus/train --validpref corpus/valid -s en -t de
  seqtrain train data-bin --recipe base --max-epoch 10 --save-dir run
  seqtrain train data-bin --arch transformer_iwslt_de_en --optimizer adam --lr 5e-4 \\
      --lr-scheduler inverse_sqrt --max-tokens 4096 --max-epoch 30

The same command again resumes the run."""
_COMMON_FLAGS = """
    trainpref validpref source_lang target_lang recipe config arch max_tokens lr max_epoch
    max_update precision eval_bleu finetune_from_model save_dir tpu
"""
# FSDP2 cuts each tensor by rows, holds it in fp32, and gathers all in one format.
_NOT_FULLY_SHARDED = (
    "sparse_embed_grad",
    "encoder_char_ngrams",
    "memory_efficient_bf16",
    "memory_efficient_fp16",
)


@dataclass(kw_only=True)
class TrainSettings(
    JobOptions,
    TrainDataOptions,
    BatchOptions,
    ModelOptions,
    ParameterOptions,
    NewTokenOptions,
    LoraOptions,
    CriterionOptions,
    OptimOptions,
    ValidationOptions,
    CheckpointOptions,
    GateOptions,
    LogOptions,
    ProbeOptions,
    DistributedOptions,
    SpeedOptions,
    NoOpOptions,
):
    """Train a translation model on a data directory, or on text with --trainpref."""

    # This is the flat object that `parse_args` returns. Training itself reads a TrainConfig.

    examples = _EXAMPLES
    common_flags = tuple(_COMMON_FLAGS.split())

    as_parsed: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """Tells the attributes that a program has set since from the defaults."""
    sized: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """What the recipe `auto` worked out, before the flags overrode it."""

    def check(self) -> None:
        self._check_validation()
        self._check_speed()
        self._check_fully_sharded()
        if self.sparse_embed_grad and self.optimizer == "adafactor":
            raise InputError(
                "--sparse-embed-grad cannot work with adafactor, whose statistics span all rows.",
                "Use another --optimizer.",
            )
        if self.target_bleu is not None and not self.eval_bleu:
            raise InputError("--target-bleu has no BLEU to judge.", "Add --eval-bleu.")
        for name in ("keep_vocabulary", "related_langs"):
            if getattr(self, name) and not self.starts_from:
                raise InputError(f"{flag_of(name)} needs --finetune-from-model or --restore-file.")
        if self.keep_vocabulary and self.adapts_vocabulary:
            raise InputError("--keep-vocabulary excludes growing and trimming the vocabulary.")

    def check_resolved(self) -> None:
        if self.rdrop_alpha and not self.has_dropout:
            raise InputError("--rdrop-alpha needs dropout, or its two passes would be the same.")
        if self.lexical_init and self.encoder_embed_dim != self.decoder_embed_dim:
            raise InputError(
                "--lexical-init needs one width for encoder and decoder.",
                "Set --encoder-embed-dim and --decoder-embed-dim alike, or add --no-lexical-init.",
            )
        if self.cuda_graphs and not (self.pack or self.input_shapes):
            raise InputError("--cuda-graphs needs fixed shapes.", "Add --pack or --input_shapes.")

    @property
    def starts_from(self) -> str | None:
        """The checkpoint that the flags name, if any."""
        return self.finetune_from_model or (
            self.restore_file if "restore_file" in self.given else None
        )

    @property
    def fine_tunes(self) -> bool:
        """Whether a new optimiser starts from a trained model."""
        return bool(self.finetune_from_model or (self.starts_from and self.reset_optimizer))

    def _check_fully_sharded(self) -> None:
        refused = [flag_of(name) for name in _NOT_FULLY_SHARDED if getattr(self, name)]
        if self.optimizer in ("adafactor", "muon"):
            refused.append(f"--optimizer {self.optimizer}")
        if refused and self.fully_sharded:
            raise InputError(
                f"{refused[0]} does not work with --ddp-backend fully_sharded.",
                "Use --zero-sharding os instead, which works with every option.",
            )

    def _check_speed(self) -> None:
        for name in ("compile", "cuda_graphs", "no_c_kernels"):
            if getattr(self, name) and self.wants_xla:
                raise InputError(
                    f"{flag_of(name)} does not work on XLA, which compiles every step itself.",
                    "Leave it out.",
                )
        for flag, is_on in (
            ("--sparse-embed-grad", self.sparse_embed_grad),
            ("--ddp-backend fully_sharded", self.fully_sharded),
            ("--probe-layers", self.probe_layers is not None),
        ):
            if is_on and self.cuda_graphs:
                raise InputError(
                    f"--cuda-graphs cannot record {flag}, which needs the host within a pass.",
                    "Leave one of them out.",
                )

    def _check_validation(self) -> None:
        best = self.best_checkpoint_metric
        for flag, metric in metrics_by_flag(self, self):
            # The trainer checks the names of another criterion's sums, once it has built it.
            if metric == "accuracy" and self.criterion in CROSS_ENTROPIES:
                if not self.report_accuracy:
                    raise InputError(f"{flag} accuracy needs --report-accuracy.")
            elif metric not in VALIDATION_METRICS and self.criterion in CROSS_ENTROPIES:
                raise unmeasured(flag, metric, VALIDATION_METRICS)
            if metric in SCORES and not self.eval_bleu:
                raise InputError(f"{flag} {metric} needs --eval-bleu.")
        known = (
            ACCURACY
            if self.report_accuracy and best == "accuracy"
            else VALIDATION_METRICS.get(best)
        )
        if known and known.higher_is_better != self.maximize_best_checkpoint_metric:
            raise InputError(
                f"with these flags, the best checkpoint would be the one with the worst {best}.",
                f"{'Add' if known.higher_is_better else 'Leave out'} "
                "--maximize-best-checkpoint-metric.",
            )
        if self.validate_at_start and self.validate_after_updates:
            raise InputError("--validate-at-start and --validate-after-updates exclude each other.")
        if not self.disable_validation:
            return
        for name, is_on in (
            ("patience", self.patience > 0),
            ("eval_bleu", self.eval_bleu),
            ("validate_at_start", self.validate_at_start),
            ("lr_scheduler", self.lr_scheduler == "reduce_lr_on_plateau"),
        ):
            if is_on:
                raise InputError(
                    f"this {flag_of(name)} needs validation.", "Leave out --disable-validation."
                )


def metrics_by_flag(saving: CheckpointOptions, gates: GateOptions) -> list[tuple[str, str]]:
    """The validation metrics that a job depends on, each after the flag that names it."""
    gated = [(flag_of(target.option), target.metric) for target in gates.metric_targets]
    return [("--best-checkpoint-metric", saving.best_checkpoint_metric), *gated]


def unmeasured(flag: str, metric: str, choices: Iterable[str]) -> InputError:
    return InputError(
        f"{flag} is {metric!r}, which validation does not measure.",
        f"Choose among {', '.join(choices)}.",
    )


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """A job's settings once they are resolved, in the groups that its parts take."""

    job: JobOptions
    data: TrainDataOptions
    """Its `data` names a directory, also where that was prepared from text."""
    batch: BatchOptions
    valid_batch: BatchOptions
    model: ModelOptions
    parameters: ParameterOptions
    new_tokens: NewTokenOptions
    lora: LoraOptions
    criterion: CriterionOptions
    optim: OptimOptions
    validation: ValidationOptions
    checkpoint: CheckpointOptions
    gates: GateOptions
    log: LogOptions
    probe: ProbeOptions
    distributed: DistributedOptions
    speed: SpeedOptions
    flat: dict[str, Any]
    """Every setting by name, as checkpoints and the record store them."""
    explicit: dict[str, Any]
    """Those that repeat the run, for config.toml."""
    sized: dict[str, Any]
    """As in TrainSettings. Checkpoints keep it, so that a run resumes with its own values."""
    for_workers: "Callable[[int], TrainConfig] | None" = None
    """The final settings, where they depend on the number of devices, which only a worker knows."""


@dataclass(kw_only=True)
class _ValidateLimits(Options):
    """Length limits and order."""

    max_source_positions: int | None = option(
        None, "longest source, if below the model's own limit", at_least=1
    )
    max_target_positions: int | None = option(None, "the same for targets", at_least=1)
    seed: int = option(1, "decides which pairs of equal length share a batch", at_least=0)


@dataclass(kw_only=True)
class ValidateSettings(
    DataOptions,
    PathOptions,
    ValidSubsetOptions,
    BatchOptions,
    ValidBatchOptions,
    _ValidateLimits,
    DeviceOptions,
    BasicLogOptions,
    InferenceNoOpOptions,
):
    """Measure a checkpoint's loss, under the criterion that it was trained with."""

    def check(self) -> None:
        if len(self.paths) > 1:
            raise InputError("validate measures one model.", "Give --path one file.")


@dataclass(kw_only=True)
class DemoOptions(Options):
    """The demo."""

    output: str | None = option(
        None, "keep the text, data and model in this new or empty folder", metavar="DIR"
    )
    max_update: int = option(800, "updates to train for", at_least=1)
    target_correct: float = option(
        0.9, "exit 3 unless this share of the translations is exactly right", at_least=0, at_most=1
    )
    seed: int = option(1, "decides the corpus and the training run", at_least=0)


@dataclass(kw_only=True)
class DemoSettings(DemoOptions):
    """Preprocess, train and translate on the CPU, with a synthetic English-German corpus."""
