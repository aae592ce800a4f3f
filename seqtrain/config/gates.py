"""Options for what a run must achieve."""

from dataclasses import dataclass

from seqtrain.config.options import Options, declarations, option
from seqtrain.errors import InputError


@dataclass(kw_only=True)
class ToleranceOptions(Options):
    """How far two curves may differ (the defaults depend on the precision)."""

    loss_tolerance: float | None = option(None, "in bits per token", at_least=0)
    gnorm_tolerance: float | None = option(None, "as a share of the gradient norm", at_least=0)
    lr_tolerance: float | None = option(None, "as a share of the learning rate", at_least=0)


@dataclass(kw_only=True)
class GateOptions(ToleranceOptions):
    """Gates: the run exits 3 unless all hold."""

    target_train_loss: float | None = option(None, "the last epoch's loss must be below this")
    target_valid_loss: float | None = option(
        None, "the last validation loss on the first subset must be below this"
    )
    target_bleu: float | None = option(
        None, "the last validation BLEU on the first subset must reach this; needs --eval-bleu"
    )
    target_wps: float | None = option(
        None, "the last epoch must reach this many real target tokens a second", at_least=0
    )
    max_compiles: int | None = option(
        None, "at most this many graphs may be compiled; fails where none ever is", at_least=0
    )
    golden: str | None = option(
        None, "stop at the first update that leaves this stored curve", metavar="RECORD"
    )

    def check(self) -> None:
        # --eval-bleu belongs to another group of the same command.
        if self.target_bleu is not None and not getattr(self, "eval_bleu", True):
            raise InputError("--target-bleu has no BLEU to judge.", "Add --eval-bleu.")
        for tolerance in declarations(ToleranceOptions):
            if self.golden is None and getattr(self, tolerance.name) is not None:
                raise InputError(f"{tolerance.flag} has no curve to apply to.", "Add --golden.")
