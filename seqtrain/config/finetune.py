"""What fine-tuning may change of a model, besides its values: its vocabulary, and adapters."""

from dataclasses import dataclass
from typing import Literal

from seqtrain.config.options import Options, flag_of, option
from seqtrain.errors import InputError


@dataclass(kw_only=True)
class VocabularyOptions(Options):
    """Growing and trimming a trained model's vocabulary."""

    grow_vocabulary: bool = option(
        False, "add the characters and tokens of the training text that the vocabulary lacks"
    )
    new_pieces_for: list[str] = option(
        [],
        "also learn longer pieces for these languages (default, when a model's vocabulary grows: "
        "those that are new to it)",
        metavar="LANG",
    )
    max_new_pieces: int = option(4000, "the most such pieces for a SentencePiece model", at_least=0)
    trim_vocabulary: bool = option(
        False, "keep only the pieces, scripts and languages of the training text"
    )
    trim_keep: list[str] = option([], "keep the pieces of this plain text too", metavar="FILE")

    @property
    def grows_vocabulary(self) -> bool:
        return self.grow_vocabulary or bool(self.new_pieces_for)

    @property
    def adapts_vocabulary(self) -> bool:
        return self.grows_vocabulary or self.trim_vocabulary

    def check(self) -> None:
        if self.trim_keep and not self.trim_vocabulary:
            raise InputError("--trim-keep needs --trim-vocabulary.")

    def check_resolved(self) -> None:
        if "max_new_pieces" in self.given and not self.grows_vocabulary:
            raise InputError("--max-new-pieces needs --grow-vocabulary or --new-pieces-for.")


@dataclass(kw_only=True)
class NewTokenOptions(Options):
    """How tokens start that a trained model lacks."""

    init_new_tokens: Literal["mean", "random"] | None = option(
        None,
        "mean: as the mean of the pieces that spelled them before (default: mean when the "
        "vocabulary grows, else random)",
    )
    related_langs: list[str] = option(
        [], "start the token of a new language as that of a known one", metavar="NEW=KNOWN"
    )

    @property
    def known_by_new_language(self) -> dict[str, str]:
        return {new: known for new, _, known in (w.partition("=") for w in self.related_langs)}

    def check(self) -> None:
        for word in self.related_langs:
            if word.count("=") != 1 or not all(word.split("=")):
                raise InputError(f"--related-langs has {word!r}.", "Write it as in: ca=es")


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
