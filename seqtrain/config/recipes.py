"""Built-in settings for `train`: fixed ones, and those that the data or a model completes."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

from seqtrain.config.model import ModelOptions

RecipeName = Literal["auto", "small-fast", "small-best", "base", "big", "finetune"]
AUTO, FINETUNE = "auto", "finetune"

_COMMON: dict[str, Any] = {
    "share_all_embeddings": True,
    "encoder_normalize_before": True,
    "decoder_normalize_before": True,
    "criterion": "label_smoothed_cross_entropy",
    "label_smoothing": 0.1,
    "adam_betas": [0.9, 0.98],
    "lr_scheduler": "hold_decay",
    "pack": True,
    "precision": "auto",
    "no_epoch_checkpoints": True,
}
_SMALL = {
    **_COMMON,
    "arch": "transformer_small",
    "optimizer": "muon",
    "lr": [0.01],
    "muon_lr": 0.014,
    "lr_decay_fraction": 0.8,
    "spm_vocab_size": 8000,
}
_LARGE = {**_COMMON, "optimizer": "adam", "warmup_updates": 4000, "spm_vocab_size": 32000}

_RATE_AT_WIDTH_512 = 1e-4

RECIPES: dict[str, dict[str, Any]] = {
    AUTO: {**_COMMON, "lr_decay_fraction": 0.8, "momentum": 0.9, "muon_steps": 3},
    "small-fast": {
        **_SMALL,
        "encoder_layers": 3,
        "decoder_layers": 3,
        "max_tokens": 1024,
        "momentum": 0.9,
        "warmup_updates": 100,
        "dropout": 0.05,
        "weight_decay": 0.1,
        "max_epoch": 5,
    },
    "small-best": {
        **_SMALL,
        "max_tokens": 2048,
        "lr": [0.008],
        "muon_lr": 0.01,
        "warmup_updates": 200,
        "dropout": 0.2,
        "rdrop_alpha": 3.0,
        "weight_decay": 0.1,
        "max_epoch": 28,
    },
    "base": {
        **_LARGE,
        "arch": "transformer",
        "max_tokens": 16384,
        "lr": [0.001],
        "dropout": 0.1,
        "max_epoch": 20,
    },
    "big": {
        **_LARGE,
        "arch": "transformer_wmt_en_de_big_t2t",
        "max_tokens": 16384,
        "update_freq": [2],
        "lr": [0.0007],
        "max_epoch": 20,
    },
    FINETUNE: {
        "criterion": "label_smoothed_cross_entropy",
        "label_smoothing": 0.1,
        "optimizer": "adam",
        "adam_betas": [0.9, 0.98],
        "lr": [_RATE_AT_WIDTH_512],
        "lr_scheduler": "reduce_lr_on_plateau",
        "lr_shrink": 0.3,
        "warmup_updates": 50,
        "clip_norm": 1.0,
        "max_tokens": 1024,
        "pack": True,
        "precision": "auto",
        "max_epoch": 20,
        "patience": 3,
        "validate_at_start": True,
        "no_epoch_checkpoints": True,
        "grow_vocabulary": True,
        "init_new_tokens": "mean",
    },
}
FINETUNE_UNVALIDATED = {
    "lr_scheduler": "hold_decay",
    "max_epoch": 3,
    "patience": -1,
    "validate_at_start": False,
}
"""What that recipe has instead under --disable-validation."""

# A user's choice on the left makes the recipe's values on the right moot, or clash with it.
_DISPLACES = {
    "arch": ("encoder_layers", "decoder_layers"),
    # Whoever counts epochs expects each to be validated.
    "max_update": ("max_epoch", "validate_interval"),
    "max_epoch": ("max_update", "validate_interval"),
    "patience": ("validate_interval",),
    "max_tokens": ("max_tokens_valid",),
    "batch_size": ("max_tokens", "max_tokens_valid", "pack"),
    "input_shapes": ("max_tokens", "max_tokens_valid"),
    "amp": ("precision",),
    "keep_last_epochs": ("no_epoch_checkpoints",),
    "encoder_embed_path": ("share_all_embeddings", "lexical_init"),
    "decoder_embed_path": ("share_all_embeddings", "lexical_init"),
    "encoder_freeze_embed": ("share_all_embeddings",),
    "decoder_freeze_embed": ("share_all_embeddings",),
    "encoder_char_ngrams": ("share_all_embeddings",),
    "sparse_embed_grad": ("share_all_embeddings",),
    "share_decoder_input_output_embed": ("share_all_embeddings",),
    **dict.fromkeys(
        ("sentencepiece_model", "bpe_codes", "gpt2_vocab_bpe", "srcdict", "tgtdict"),
        ("spm_vocab_size",),
    ),
    "data": ("spm_vocab_size", "grow_vocabulary"),
    **dict.fromkeys(
        ("keep_vocabulary", "spm_vocab_size", "fixed_dictionary", "source_dict", "target_dict"),
        ("grow_vocabulary",),
    ),
    "validate_after_updates": ("validate_at_start",),
}
OPTIMISER_CHOICES = ("optimizer", "lr", "lr_scheduler")


def recipe_values(
    name: str | None, given: Collection[str], sized: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """What the recipe sets beside the options that the user gave. An unknown one sets nothing.

    `sized` is the part of `auto` that follows from the corpus.
    """
    displaced = {other for chosen in given for other in _DISPLACES.get(chosen, ())}
    values = {**(sized or {}), **RECIPES.get(name or "", {})}
    return {key: value for key, value in values.items() if key not in displaced}


def leaves_recipe_open(given: Collection[str]) -> bool:
    return not any(name in given for name in ("recipe", *OPTIMISER_CHOICES))


def finetune_training(
    model: ModelOptions, pairs: int, *, new_language: bool, lora: bool
) -> dict[str, Any]:
    """A wider model bears a lower rate, and adapters need a higher one than whole matrices."""
    width, values = model.decoder.width, dict[str, Any]()
    rate = _RATE_AT_WIDTH_512 * (512 / width) ** 2
    if lora:
        rate *= 10
    elif new_language and pairs < 10_000 and width < 512:
        # It has far to go, and would learn so few pairs by heart.
        rate, values = 2.5 * rate, {"dropout": max(model.dropout, 0.2), "rdrop_alpha": 2.0}
    return {"lr": [float(f"{min(rate, 0.005):.2g}")], **values}


def finetune_tokens(pairs: int) -> int:
    """A small corpus needs many updates, and a large one a busy device."""
    return 1024 if pairs < 100_000 else 4096


def recipe_for(pairs: int) -> str:
    """The choice of version 0.1, for a run whose checkpoint names no recipe."""
    return "small-fast" if pairs < 300_000 else "base" if pairs < 10_000_000 else "big"
