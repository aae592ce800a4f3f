"""The loss, the optimiser and its schedule, precision and clipping."""

import math
import pkgutil
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from seqtrain.config.options import Options, flag_of, option, unused_under
from seqtrain.config.parser import integers, mapping, number_pair, numbers
from seqtrain.errors import InputError

CROSS_ENTROPIES = ("cross_entropy", "label_smoothed_cross_entropy")


def _built_in_criterions() -> list[str]:
    """Each module of train/criterions is one. They need torch, so they are only listed here."""
    modules = pkgutil.iter_modules([str(Path(__file__).parents[1] / "train" / "criterions")])
    return sorted({*CROSS_ENTROPIES, *(module.name for module in modules)})


CRITERIONS = _built_in_criterions()
"""What --criterion chooses from. `register_criterion` adds to it."""


@dataclass(kw_only=True)
class CriterionOptions(Options):
    """Loss."""

    criterion: str = option("cross_entropy", "the loss", choices=CRITERIONS)
    label_smoothing: float = option(
        0.0, "share of the label's probability spread over the other tokens", at_least=0, below=1
    )
    sentence_avg: bool = option(False, "divide the loss by sentences instead of tokens")
    rdrop_alpha: float = option(
        0.0,
        "run each batch twice under different dropout, and pull the two predictions together "
        "with this weight (R-Drop); 0: one pass",
        at_least=0,
    )
    report_accuracy: bool = option(
        False, "also report the percentage of target tokens that the model ranks first"
    )
    ignore_prefix_size: int = option(
        0, "leave each target's first N tokens out of the loss and the accuracy", at_least=0
    )

    @property
    def smoothing(self) -> float:
        """A value that a recipe or a stored run left behind counts only under its criterion."""
        counts = self.criterion == "label_smoothed_cross_entropy" or "label_smoothing" in self.given
        return self.label_smoothing if counts else 0.0

    def unused(self) -> dict[str, InputError]:
        users: dict[str, tuple[str, ...]] = {}
        if self.label_smoothing:
            users["label_smoothing"] = ("label_smoothed_cross_entropy",)
        for name in ("rdrop_alpha", "report_accuracy", "ignore_prefix_size"):
            if getattr(self, name):
                users[name] = CROSS_ENTROPIES
        return unused_under("--criterion", self.criterion, users)


@dataclass(kw_only=True)
class OptimizerOptions(Options):
    """Optimiser."""

    optimizer: Literal["adam", "sgd", "nag", "adagrad", "adafactor", "muon"] = option(
        "adam", "muon takes the layers' matrices and leaves the rest to adam"
    )
    lr: list[float] = option(
        [0.25],
        "learning rate; with --lr-scheduler fixed, a list gives one an epoch",
        aliases=["--learning-rate"],
        parse=numbers,
        metavar="X[,X...]",
        at_least=0,
    )
    update_freq: list[int] = option(
        [1],
        "batches that each worker adds up for an update; a list gives one an epoch",
        parse=integers,
        metavar="N[,N...]",
        at_least=1,
        at_most=1_000_000,
    )
    weight_decay: float = option(0.0, "weight decay", aliases=["--wd"], at_least=0)
    adam_betas: list[float] = option(
        [0.9, 0.999], "Adam's betas", parse=number_pair, metavar="PAIR", at_least=0, below=1
    )
    adam_eps: float = option(1e-8, "Adam's epsilon", above=0)
    momentum: float | None = option(
        None, "momentum (default: 0 for sgd, 0.99 for nag, 0.95 for muon)", at_least=0, below=1
    )
    muon_lr: float = option(0.01, "Muon's rate when the schedule is at --lr", at_least=0)
    muon_steps: int = option(
        5, "Newton-Schulz steps of Muon: Jordan's 5, or 3 steeper ones that cost less"
    )
    adafactor_eps: list[float] = option(
        [1e-30, 1e-3],
        "Adafactor's floors for the squared gradient and the parameter's scale",
        parse=number_pair,
        metavar="PAIR",
    )
    clip_threshold: float = option(1.0, "Adafactor's limit on an update's RMS", above=0)
    decay_rate: float = option(-0.8, "exponent of Adafactor's second-moment decay", at_most=0)
    beta1: float | None = option(None, "gives Adafactor a first moment", at_least=0, below=1)
    scale_parameter: bool = option(False, "Adafactor scales the rate by the parameter's RMS")
    relative_step: bool = option(False, "Adafactor sets its own rate from the step count")
    warmup_init: bool = option(False, "that rate begins with a warm-up")

    def batches_per_update(self, epoch: int) -> int:
        return self.update_freq[min(epoch, len(self.update_freq)) - 1]

    def unused(self) -> dict[str, InputError]:
        adafactor = ("adafactor_eps", "clip_threshold", "decay_rate", "beta1", "scale_parameter")
        users: dict[str, tuple[str, ...]] = {
            "adam_betas": ("adam", "muon"),
            "adam_eps": ("adam", "muon"),
            "momentum": ("sgd", "nag", "muon"),
            **dict.fromkeys(("muon_lr", "muon_steps"), ("muon",)),
            **dict.fromkeys((*adafactor, "relative_step", "warmup_init"), ("adafactor",)),
        }
        unused = unused_under("--optimizer", self.optimizer, users)
        if self.relative_step:
            unused["lr"] = InputError(
                "--relative-step sets the learning rate itself.", "Leave out --lr."
            )
        return unused

    def check(self) -> None:
        if self.warmup_init and not self.relative_step:
            raise InputError("--warmup-init needs --relative-step.")
        if self.muon_steps not in (3, 5):
            raise InputError(f"--muon-steps is {self.muon_steps}, but must be 3 or 5.")
        if self.optimizer == "muon" and not self.lr[0]:
            raise InputError("--optimizer muon needs an --lr above 0.")


@dataclass(kw_only=True)
class EmaOptions(Options):
    """Moving average of the weights."""

    store_ema: bool = option(
        False, "keep one in the checkpoints; `seqtrain average --ema` makes a model of it"
    )
    ema_decay: float = option(0.9999, "the share of it that an update keeps", at_least=0, below=1)
    ema_start_update: int = option(0, "before this update it equals the weights", at_least=0)
    ema_update_freq: int = option(1, "move it only at every Nth update", at_least=1)
    ema_fp32: bool = option(False, "no effect: it is always fp32")

    def check(self) -> None:
        for name in ("ema_decay", "ema_start_update", "ema_update_freq"):
            if name in self.given and not self.store_ema:
                raise InputError(f"{flag_of(name)} needs --store-ema.")


@dataclass(kw_only=True)
class StopOptions(Options):
    """When to stop."""

    max_epoch: int = option(0, "stop after this epoch; 0: never", aliases=["--me"], at_least=0)
    max_update: int = option(0, "stop after this update; 0: never", aliases=["--mu"], at_least=0)
    stop_time_hours: float = option(0.0, "stop after this long in all; 0: never", at_least=0)
    stop_min_lr: float = option(-1.0, "stop before an epoch once the rate has fallen this low")
    patience: int = option(-1, "stop after this many validations without gain; -1: never")


SchedulerName = Literal[
    "fixed",
    "inverse_sqrt",
    "cosine",
    "polynomial_decay",
    "reduce_lr_on_plateau",
    "hold_decay",
    "tri_stage",
    "triangular",
    "step",
    "manual",
]
_WITH_MIN_LR = ("cosine", "step")
_WITHOUT_WARMUP_UPDATES = ("tri_stage", "triangular", "manual")
_TRI_STAGE_LENGTHS = ("warmup_steps", "hold_steps", "decay_steps")


class RateSpan(NamedTuple):
    """An entry of --epoch2lr or --update2lr."""

    first: int
    last: int
    rate: float


def rate_spans(rates: dict[str, Any]) -> list[RateSpan]:
    spans = []
    for key, rate in rates.items():
        for part in str(key).split(","):
            match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", part.replace(" ", ""))
            if not match or not isinstance(rate, int | float) or not 0 <= rate < math.inf:
                raise InputError(
                    f"--lr-scheduler manual cannot read the entry {key!r}: {rate!r}.",
                    """Write the rates as in '{"1-3": 0.001, "4,5": 0.0005, "6": 0.0001}'.""",
                )
            spans.append(RateSpan(int(match[1]), int(match[2] or match[1]), rate))
    return spans


@dataclass(kw_only=True)
class ScheduleOptions(OptimizerOptions, StopOptions):
    """Learning rate schedule."""

    lr_scheduler: SchedulerName = option(
        "fixed", "hold_decay warms up, holds, and falls linearly to the run's end"
    )
    warmup_updates: int | None = option(
        None, "updates of warm-up (default: 4000 for inverse_sqrt, else 0)", at_least=0
    )
    warmup_init_lr: float = option(-1.0, "the rate at which warm-up starts; below 0: the lowest")
    lr_shrink: float = option(0.1, "factor of each annealing step, cycle or plateau")
    force_anneal: int | None = option(None, "fixed: shrink from this epoch on", aliases=["--fa"])
    min_lr: float | None = option(
        None, "cosine, step: the lowest rate (default: 0); otherwise the same as --stop-min-lr"
    )
    lr_period_updates: float = option(
        -1.0, "cosine, triangular: first cycle's length; below 0: to --max-update, or 5000"
    )
    t_mult: float = option(1.0, "cosine: each cycle's length over the last one's", at_least=1)
    total_num_update: float | None = option(None, "polynomial_decay: where the decay ends", above=0)
    end_learning_rate: float = option(0.0, "polynomial_decay, hold_decay: last rate", at_least=0)
    power: float = option(1.0, "polynomial_decay: the exponent")
    lr_patience: int = option(0, "reduce_lr_on_plateau: epochs without gain to bear", at_least=0)
    lr_threshold: float = option(1e-4, "reduce_lr_on_plateau: relative gain that counts")
    lr_decay_fraction: float = option(
        0.6, "hold_decay: the share of the run over which the rate falls", above=0, at_most=1
    )
    warmup_steps: int = option(0, "tri_stage: updates in which the rate rises", at_least=0)
    hold_steps: int = option(0, "tri_stage: updates in which it stays at --lr", at_least=0)
    decay_steps: int = option(0, "tri_stage: updates in which it falls exponentially", at_least=0)
    phase_ratio: list[float] | None = option(
        None,
        "tri_stage: those three as shares of --max-update",
        parse=numbers,
        metavar="X,X,X",
        at_least=0,
    )
    init_lr_scale: float = option(0.01, "tri_stage: the first rate over --lr", at_least=0)
    final_lr_scale: float = option(0.01, "tri_stage: the last rate over --lr", above=0)
    max_lr: float | None = option(None, "triangular: the first peak; --lr is the lowest rate")
    shrink_min: bool = option(False, "triangular: --lr-shrink also lowers the lowest rate")
    lr_decay_period: int = option(
        25_000, "step: updates between two decays", aliases=["--lr-deacy-period"], at_least=1
    )
    lr_decay: float = option(0.5, "step: the factor of each decay", at_least=0, at_most=1)
    epoch2lr: dict[str, Any] = option(
        {},
        """manual: rates from these epochs on, such as '{"1": 0.001, "10": 0.0005}'""",
        parse=mapping,
        metavar="JSON",
    )
    update2lr: dict[str, Any] = option(
        {}, "manual: the same by finished updates, which wins", parse=mapping, metavar="JSON"
    )

    @property
    def stage_lengths(self) -> list[int]:
        """Of tri_stage's warm-up, hold and decay."""
        if self.phase_ratio is None:
            return [self.warmup_steps, self.hold_steps, self.decay_steps]
        return [int(self.max_update * share) for share in self.phase_ratio]

    @property
    def warmup(self) -> int:
        if self.lr_scheduler in _WITHOUT_WARMUP_UPDATES:
            return self.stage_lengths[0] if self.lr_scheduler == "tri_stage" else 0
        if self.warmup_updates is None:
            return 4000 if self.lr_scheduler == "inverse_sqrt" else 0
        return self.warmup_updates

    @property
    def stopping_rate(self) -> float:
        if self.min_lr is None or self.lr_scheduler in _WITH_MIN_LR:
            return self.stop_min_lr
        return self.min_lr

    def unused(self) -> dict[str, InputError]:
        users: dict[str, tuple[str, ...]] = {
            "warmup_init_lr": ("inverse_sqrt", "cosine", "reduce_lr_on_plateau", "step"),
            "lr_shrink": ("fixed", "cosine", "reduce_lr_on_plateau", "triangular"),
            "force_anneal": ("fixed",),
            "end_learning_rate": ("polynomial_decay", "hold_decay"),
            "lr_decay_fraction": ("hold_decay",),
            "lr_period_updates": ("cosine", "triangular"),
            "t_mult": ("cosine",),
            **dict.fromkeys((*_TRI_STAGE_LENGTHS, "phase_ratio"), ("tri_stage",)),
            **dict.fromkeys(("init_lr_scale", "final_lr_scale"), ("tri_stage",)),
            **dict.fromkeys(("max_lr", "shrink_min"), ("triangular",)),
            **dict.fromkeys(("lr_decay_period", "lr_decay"), ("step",)),
            **dict.fromkeys(("epoch2lr", "update2lr"), ("manual",)),
            **dict.fromkeys(("total_num_update", "power"), ("polynomial_decay",)),
            **dict.fromkeys(("lr_patience", "lr_threshold"), ("reduce_lr_on_plateau",)),
        }
        unused = unused_under("--lr-scheduler", self.lr_scheduler, users)
        if self.lr_scheduler == "cosine":  # as fairseq had it until 0.10
            unused["max_lr"] = InputError(
                "--max-lr means nothing with --lr-scheduler cosine.",
                "That falls from --lr to --min-lr. Give the highest rate as --lr.",
            )
        if self.lr_scheduler in _WITHOUT_WARMUP_UPDATES:
            unused["warmup_updates"] = InputError(
                f"--warmup-updates means nothing with --lr-scheduler {self.lr_scheduler}.",
                "Leave it out. tri_stage has --warmup-steps.",
            )
        return unused

    def check(self) -> None:
        kind = self.lr_scheduler
        if len(self.lr) > 1 and kind != "fixed":
            raise InputError(f"--lr-scheduler {kind} takes one --lr.", "A list needs `fixed`.")
        if kind not in _WITH_MIN_LR and {"min_lr", "stop_min_lr"} <= self.given:
            raise InputError("--min-lr means --stop-min-lr here.", "Give only one of them.")
        if kind == "cosine" and self.lr_period_updates <= 0 and self.max_update <= self.warmup:
            raise InputError(
                "--lr-scheduler cosine does not know how long its cycle is.",
                "Give --lr-period-updates, or a --max-update beyond the warm-up.",
            )
        if kind == "polynomial_decay" and self.total_num_update is None:
            raise InputError("--lr-scheduler polynomial_decay needs --total-num-update.")
        if kind == "hold_decay" and not (self.max_update or self.max_epoch):
            raise InputError("--lr-scheduler hold_decay needs --max-update or --max-epoch.")
        if kind == "tri_stage":
            self._check_stages()
        if kind == "triangular" and (self.max_lr or 0) <= self.lr[0]:
            raise InputError("--lr-scheduler triangular needs a --max-lr above --lr.")
        if kind == "triangular" and 0 <= self.lr_period_updates < 2:
            raise InputError("--lr-scheduler triangular needs --lr-period-updates of 2 or more.")
        if kind == "manual" and not rate_spans(self.epoch2lr) + rate_spans(self.update2lr):
            raise InputError("--lr-scheduler manual needs --epoch2lr or --update2lr.")

    def _check_stages(self) -> None:
        if (shares := self.phase_ratio) is not None:
            if len(shares) != 3 or not math.isclose(sum(shares), 1):
                raise InputError("--phase-ratio takes three shares that add up to 1.")
            if any(getattr(self, name) for name in _TRI_STAGE_LENGTHS):
                raise InputError("--phase-ratio replaces --warmup-steps and the other two lengths.")
        if not any(self.stage_lengths):
            raise InputError(
                "--lr-scheduler tri_stage does not know how long its stages are.",
                "Give --warmup-steps, --hold-steps and --decay-steps, or --phase-ratio and "
                "--max-update.",
            )


# Each switch, and the format that it means.
PRECISION_SWITCHES = {
    "fp16": "fp16",
    "memory_efficient_fp16": "fp16",
    "amp": "fp16",
    "bf16": "bf16",
    "memory_efficient_bf16": "bf16",
}
_DIFFERENT_FORMATS = ("the precision flags ask for different formats.", "Give only one of them.")
_LOSS_SCALE_OPTIONS = (
    "fp16_init_scale",
    "fp16_scale_window",
    "fp16_scale_tolerance",
    "min_loss_scale",
    "threshold_loss_scale",
)


@dataclass(kw_only=True)
class PrecisionOptions(Options):
    """Precision."""

    precision: Literal["fp32", "bf16", "fp16", "auto"] = option(
        "fp32", "the model's format; auto takes the fastest that is safe on the hardware"
    )
    bf16: bool = option(False, "a bf16 model with fp32 master weights")
    fp16: bool = option(False, "an fp16 model with fp32 master weights and a dynamic loss scale")
    memory_efficient_bf16: bool = option(False, "--bf16 without masters, rounding stochastically")
    memory_efficient_fp16: bool = option(False, "--fp16 without masters")
    amp: bool = option(False, "an fp32 model under autocast: to fp16, or with --bf16 to bf16")
    fp16_init_scale: float = option(
        128.0, "the first loss scale", aliases=["--amp-init-scale"], above=0, at_most=1e30
    )
    fp16_scale_window: int | None = option(
        None,
        "clean updates before the scale doubles (default: 16384 over the batches of an update)",
        aliases=["--amp-scale-window"],
        at_least=1,
    )
    fp16_scale_tolerance: float = option(
        0.0, "share of steps that may overflow before the scale halves", at_least=0, at_most=1
    )
    min_loss_scale: float = option(1e-4, "give up when the scale falls this low", at_least=0)
    threshold_loss_scale: float | None = option(None, "never halve the scale below this", above=0)

    @property
    def requested_format(self) -> str:
        """fp32, bf16, fp16 or auto."""
        formats = self._switched_formats()
        if formats:
            return min(formats)
        return "fp16" if self.amp and self.precision == "fp32" else self.precision

    def _switched_formats(self) -> set[str]:
        return {
            f for name, f in PRECISION_SWITCHES.items() if name != "amp" and getattr(self, name)
        }

    def check(self) -> None:
        formats = self._switched_formats() | (
            {self.precision} if "precision" in self.given else set()
        )
        if len(formats) > 1 or (self.amp and "fp32" in formats):
            raise InputError(*_DIFFERENT_FORMATS)
        if self.amp and (self.memory_efficient_bf16 or self.memory_efficient_fp16):
            raise InputError(
                "--amp keeps fp32 weights, which --memory-efficient-* does without.", "Choose one."
            )

    def unused(self) -> dict[str, InputError]:
        chosen, unused = self.requested_format, {}
        if self._switched_formats() - {self.precision}:
            unused["precision"] = InputError(*_DIFFERENT_FORMATS)
        for name in _LOSS_SCALE_OPTIONS if chosen in ("fp32", "bf16") else ():
            unused[name] = InputError(
                f"{flag_of(name)} means nothing in {chosen}, which has no loss scale.",
                "Leave it out, or use --fp16.",
            )
        return unused


@dataclass(kw_only=True)
class ClipOptions(Options):
    """Gradient clipping."""

    clip_norm: float = option(0.0, "limit on the whole gradient's L2 norm; 0: none", at_least=0)
    clip_tensor_norm: float | None = option(None, "limit on each tensor's gradient norm", above=0)
    clip_tensor_norm_type: Literal["l1", "l2"] = option("l2", "that norm")
    clip_tensor_relative: bool = option(False, "multiply that limit by the parameter's own norm")
    clip_tensor_floor: float = option(1e-3, "the least that a parameter's norm counts as", above=0)
    clip_tensor_value: list[float] | None = option(
        None, "clamp each element of the gradient", nargs=2, metavar=("MIN", "MAX")
    )
    clip_tensor_include: list[str] = option([], "clip only these tensors", metavar="GLOB")
    clip_tensor_exclude: list[str] = option([], "never clip these tensors", metavar="GLOB")
    log_norm_ratio: bool = option(
        False, "record each tensor's gradient norm over its parameter norm, before clipping"
    )

    def check(self) -> None:
        by_norm, by_value = self.clip_tensor_norm is not None, self.clip_tensor_value is not None
        if by_norm and by_value:
            raise InputError(
                "--clip-tensor-norm and --clip-tensor-value are two ways to clip a tensor.",
                "Choose one; either composes with --clip-norm.",
            )
        if self.clip_tensor_value is not None:
            low, high = self.clip_tensor_value
            if not low <= 0 <= high or low == high:
                raise InputError(
                    f"--clip-tensor-value {low:g} {high:g} is not a range around 0.",
                    "Give MIN <= 0 <= MAX, so that a zero gradient stays zero.",
                )
        ratios = self.log_norm_ratio
        for name, is_used, needed in (
            ("clip_tensor_relative", by_norm, "--clip-tensor-norm"),
            ("clip_tensor_norm_type", by_norm or ratios, "--clip-tensor-norm"),
            ("clip_tensor_floor", self.clip_tensor_relative or ratios, "--clip-tensor-relative"),
            ("clip_tensor_include", by_norm or by_value or ratios, "--clip-tensor-norm or -value"),
            ("clip_tensor_exclude", by_norm or by_value or ratios, "--clip-tensor-norm or -value"),
        ):
            if name in self.given and getattr(self, name) and not is_used:
                raise InputError(f"{flag_of(name)} needs {needed}.")


@dataclass(kw_only=True)
class OptimOptions(ScheduleOptions, EmaOptions, PrecisionOptions, ClipOptions):
    """All that turns gradients into new weights."""
