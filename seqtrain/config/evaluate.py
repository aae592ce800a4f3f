"""The settings of `evaluate`."""

from dataclasses import dataclass, replace

from seqtrain.config.conditions import flag_of
from seqtrain.config.declarations import REQUIRED, option
from seqtrain.config.decode import TranslatorOptions
from seqtrain.config.metrics import GateOptions, MetricTarget, ReportOptions
from seqtrain.config.options import Options
from seqtrain.config.preprocess import UNSET_VARIABLE, FormatOptions
from seqtrain.config.search import BleuOptions
from seqtrain.errors import InputError
from seqtrain.urls import split_list


@dataclass(kw_only=True)
class ScoreGateOptions(Options):
    """Gates: evaluate exits 3 unless all pass. Among several models, they spare the baseline."""

    target_bleu: float | None = option(
        None, "BLEU must reach this on each test set", needs="testpref"
    )
    target_at_least: list[str] = option(
        [], "these scores must reach X, as in chrf=55", metavar="NAME=X", needs="testpref"
    )
    target_at_most: list[str] = option(
        [],
        "these scores or counts of faults must not exceed X, as in ter=50 loops=0",
        metavar="NAME=X",
        needs="testpref",
    )

    @property
    def targets(self) -> list[MetricTarget]:
        named = self.group(GateOptions).metric_targets
        if self.target_bleu is None:
            return named
        return [MetricTarget("target_at_least", "bleu", self.target_bleu), *named]

    def check(self) -> None:
        self.group(GateOptions).check()


@dataclass(kw_only=True)
class EvaluateSettings(
    ScoreGateOptions, ReportOptions, BleuOptions, FormatOptions, TranslatorOptions
):
    """Score and compare models on parallel text, or rank training pairs by a model's loss."""

    examples = """
        seqtrain evaluate --path checkpoints --testpref test --html report.html
        seqtrain evaluate --path old new --testpref test.tsv --target-bleu 30
        seqtrain evaluate --path checkpoints --trainpref train --worst 50
    """
    common_flags = ("path", "testpref", "trainpref", "html", "worst", "add_metrics", "target_bleu")

    path: list[str] = option(  # type: ignore[assignment]
        REQUIRED,
        "checkpoints, save directories or published models; A:B is an ensemble. Each further "
        "model is tested for significance against the first",
        path="MODEL",
    )
    testpref: list[str] = option(
        [], "text to translate and score, in any format of train's; each is a test set", path="P"
    )
    trainpref: list[str] = option(
        [], "text whose pairs are ranked by the model's loss, to find its noise", path="P"
    )
    worst: int = option(20, "how many sentences or pairs each list shows", at_least=1)
    resamples: int = option(
        1000,
        "bootstrap samples of the intervals and the significance test",
        at_least=100,
        at_most=1e6,
        needs="testpref",
    )
    html: str | None = option(
        None, "write one page with the scores and the worst sentences", path="FILE", output=True
    )
    losses: str | None = option(
        None,
        "write every training pair with its file, line and loss, as JSON Lines",
        path="FILE",
        output=True,
        needs="trainpref",
    )

    @property
    def paths(self) -> list[str]:
        return [member for model in self.path for member in split_list(model, ":")]

    def for_model(self, path: str) -> TranslatorOptions:
        return replace(self.group(TranslatorOptions), path=path)

    def check(self) -> None:
        if not (self.testpref or self.trainpref):
            raise InputError(
                "this command needs text.",
                "Give --testpref to score the model, or --trainpref to find noisy pairs.",
            )
        if not all(word.strip(",") for word in [*self.testpref, *self.trainpref]):
            raise InputError("--testpref or --trainpref has an empty name.", UNSET_VARIABLE)
        if self.trainpref and len(self.path) > 1:
            raise InputError(
                "--trainpref ranks pairs by the loss of one model.", "Name one, or an ensemble A:B."
            )
        for name in sorted(self.given & {"nbest", "keep_inference_langtok"}):
            if getattr(self, name) != getattr(TranslatorOptions, name):
                raise InputError(f"evaluate scores one plain translation, with no {flag_of(name)}.")
