"""What fine-tuning may change of a model, besides its values: its vocabulary, and adapters."""

from dataclasses import dataclass

from seqtrain.config.options import Options, flag_of, option
from seqtrain.errors import InputError


@dataclass(kw_only=True)
class LoraOptions(Options):
    """LoRA."""

    lora_rank: int = option(
        0,
        "freeze the model, and train a change of this rank to each target; 0: train all of it",
        at_least=0,
        at_most=10_000,
    )
    lora_alpha: float | None = option(
        None, "the change is scaled by this over the rank (default: twice the rank)", above=0
    )
    lora_targets: list[str] = option(
        ["*"],
        "the layers' matrices that get an adapter, such as q_proj or 'decoder.*'",
        metavar="GLOB",
    )

    @property
    def lora_scale(self) -> float:
        return 2.0 if self.lora_alpha is None else self.lora_alpha / self.lora_rank

    def check(self) -> None:
        for name in ("lora_alpha", "lora_targets"):
            if name in self.given and not self.lora_rank:
                raise InputError(f"{flag_of(name)} needs --lora-rank.")
