"""Number formats and gradient clipping."""

from dataclasses import dataclass
from typing import Literal

from seqtrain.config.optimization import AverageOptions, LossOptions, OptimizerOptions
from seqtrain.config.options import Options, flag_of, option
from seqtrain.errors import InputError

# Each switch, and the format that it means.
PRECISION_SWITCHES = {
    "fp16": "fp16",
    "memory_efficient_fp16": "fp16",
    "amp": "fp16",
    "bf16": "bf16",
    "memory_efficient_bf16": "bf16",
}
_LOSS_SCALE_OPTIONS = (
    *("fp16_init_scale", "fp16_scale_window", "fp16_scale_tolerance"),
    *("min_loss_scale", "threshold_loss_scale"),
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
            raise InputError(
                "the precision flags ask for different formats.", "Give only one of them."
            )
        if self.amp and (self.memory_efficient_bf16 or self.memory_efficient_fp16):
            raise InputError(
                "--amp keeps fp32 weights, which --memory-efficient-* does without.", "Choose one."
            )
        if self.requested_format in ("fp32", "bf16"):
            for name in sorted(self.given.intersection(_LOSS_SCALE_OPTIONS)):
                raise InputError(
                    f"{flag_of(name)} means nothing in {self.requested_format}, "
                    "which has no loss scale.",
                    "Leave it out, or use --fp16.",
                )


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
class UpdateOptions(LossOptions, OptimizerOptions, AverageOptions, PrecisionOptions, ClipOptions):
    """All that an update depends on."""
