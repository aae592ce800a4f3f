"""Options for log lines, the metrics file, trackers, reports and gates."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from seqtrain.config.conditions import flag_of
from seqtrain.config.declarations import option
from seqtrain.config.effects import Effect
from seqtrain.config.options import Options
from seqtrain.config.parser import number
from seqtrain.errors import InputError


class ValidationMetric(NamedTuple):
    title: str
    higher_is_better: bool
    digits: int
    """The digits that the log shows. Checkpoints are ranked by these alone, as in fairseq."""


SCORES = {
    "bleu": ValidationMetric("BLEU", higher_is_better=True, digits=2),
    "chrf": ValidationMetric("chrF", higher_is_better=True, digits=2),
    "chrf++": ValidationMetric("chrF++", higher_is_better=True, digits=2),
    "ter": ValidationMetric("TER", higher_is_better=False, digits=2),
    "wer": ValidationMetric("WER", higher_is_better=False, digits=2),
    "cer": ValidationMetric("CER", higher_is_better=False, digits=2),
    "exact": ValidationMetric("exact match", higher_is_better=True, digits=2),
}
"""The metrics of translations, which need --eval-bleu."""
VALIDATION_METRICS = {
    "loss": ValidationMetric("loss", higher_is_better=False, digits=3),
    "nll_loss": ValidationMetric("NLL", higher_is_better=False, digits=3),
    "ppl": ValidationMetric("perplexity", higher_is_better=False, digits=2),
    **SCORES,
}
"""The built-in validation metrics. A criterion may add more."""
ACCURACY = ValidationMetric("accuracy", higher_is_better=True, digits=3)


def title_of(metric: str) -> str:
    return VALIDATION_METRICS[metric].title if metric in VALIDATION_METRICS else metric


def as_logged(metric: str, value: float) -> float:
    return round(value, VALIDATION_METRICS[metric].digits if metric in VALIDATION_METRICS else 3)


class MetricTarget(NamedTuple):
    """One NAME=X of --target-at-least or --target-at-most."""

    option: str
    metric: str
    value: float

    @property
    def higher_is_better(self) -> bool:
        return self.option == "target_at_least"

    @classmethod
    def parse(cls, option: str, word: str) -> "MetricTarget":
        metric, _, value = word.partition("=")
        try:
            return cls(option, metric, number(value))
        except ValueError:
            problem = f"{flag_of(option)} takes a metric and a number, found {word!r}."
            raise InputError(problem, "Write NAME=X, as in chrf=55.") from None


@dataclass(kw_only=True)
class BasicLogOptions(Options):
    """Logs."""

    affects = Effect.NONE

    log_format: Literal["tqdm", "simple", "json", "none"] | None = option(
        None, "how metrics are printed (default: tqdm on a terminal, else simple)"
    )
    log_interval: int = option(
        100, "updates between two log lines; no effect outside training", at_least=1
    )
    no_progress_bar: bool = option(False, "print plain lines on a terminal too")
    log_file: str | None = option(
        None, "also append the log to this file", path="FILE", output=True
    )
    metrics_file: str | None = option(
        None,
        "write the metrics here, one JSON object a line (training's default: "
        "SAVE_DIR/metrics.jsonl)",
        path="FILE",
        output=True,
    )


@dataclass(kw_only=True)
class ReportOptions(Options):
    """Reports for CI."""

    affects = Effect.NONE

    junit_xml: str | None = option(
        None, "write the verdicts as JUnit XML", path="FILE", output=True
    )
    json: str | None = option(
        None, "write the verdicts and metrics as JSON", path="FILE", output=True
    )
    markdown: str | None = option(
        None, "write a summary for a pull request", path="FILE", output=True
    )


@dataclass(kw_only=True)
class LogOptions(BasicLogOptions, ReportOptions):
    """Training logs and trackers."""

    affects = Effect.NONE

    log_steps: int | None = option(
        None, "log at every Nth step of each epoch, in place of --log-interval", at_least=1
    )
    suppress_loss_report: bool = option(
        False,
        "leave loss, nll_loss, ppl and gnorm out of mid-epoch lines; the metrics file keeps them",
    )
    metrics_debug: bool = option(False, "print the device runtime's metrics after each epoch")
    tensorboard_logdir: str | None = option(None, "write TensorBoard events here", path="DIR")
    wandb_project: str | None = option(
        None, "send metrics to this Weights & Biases project", metavar="NAME"
    )

    def check(self) -> None:
        if self.wandb_project and set(self.wandb_project) & set("/\\#?%:"):
            raise InputError(
                f"--wandb-project is {self.wandb_project!r}, but cannot hold any of / \\ # ? % :",
                "Give the project's name alone; WANDB_ENTITY names the team.",
            )

    @property
    def updates_between_logs(self) -> int:
        return self.log_steps or self.log_interval

    def line_is_due(self, num_updates: int, step_in_epoch: int) -> bool:
        """--log_steps counts within the epoch, and --log-interval over the whole run."""
        count = step_in_epoch if self.log_steps else num_updates
        return count % self.updates_between_logs == 0


@dataclass(kw_only=True)
class ToleranceOptions(Options):
    """How far two curves may differ (the defaults depend on the precision)."""

    affects = Effect.NONE

    loss_tolerance: float | None = option(
        None, "largest difference in the loss, in bits per token", at_least=0, needs="golden"
    )
    gnorm_tolerance: float | None = option(
        None,
        "largest difference in the gradient norm, as a share of it",
        at_least=0,
        needs="golden",
    )
    lr_tolerance: float | None = option(
        None,
        "largest difference in the learning rate, as a share of it",
        at_least=0,
        needs="golden",
    )


@dataclass(kw_only=True)
class GateOptions(ToleranceOptions):
    """Gates: the run exits 3 unless all pass."""

    affects = Effect.NONE

    target_train_loss: float | None = option(None, "the last epoch's loss must be below this")
    target_valid_loss: float | None = option(
        None, "the result's validation loss on the first subset must be below this"
    )
    target_bleu: float | None = option(
        None,
        "the result's validation BLEU on the first subset must reach this; needs --eval-bleu",
        needs="eval_bleu",
    )
    target_at_least: list[str] = option(
        [],
        "these validation metrics of the result must reach X on the first subset, as in chrf=55",
        metavar="NAME=X",
    )
    target_at_most: list[str] = option(
        [], "these validation metrics must not exceed X, as in ter=50 ppl=8", metavar="NAME=X"
    )
    target_wps: float | None = option(
        None, "the last epoch must reach this many real target tokens a second", at_least=0
    )
    max_compiles: int | None = option(
        None,
        "at most this many graphs may be compiled; fails on a device that compiles none",
        at_least=0,
    )
    golden: str | None = option(
        None,
        "stop at the first update that deviates from the curve in this metrics file",
        path="FILE",
    )

    @property
    def metric_targets(self) -> list[MetricTarget]:
        return [
            *(MetricTarget.parse("target_at_least", word) for word in self.target_at_least),
            *(MetricTarget.parse("target_at_most", word) for word in self.target_at_most),
        ]

    def check(self) -> None:
        for target in self.metric_targets:
            known = VALIDATION_METRICS.get(target.metric)
            if known and known.higher_is_better != target.higher_is_better:
                raise InputError(
                    f"{flag_of(target.option)} would let a worse {known.title} pass.",
                    f"Use --target-at-{'least' if known.higher_is_better else 'most'}.",
                )
