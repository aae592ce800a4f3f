"""How a job differs from the one that wrote a checkpoint.

Settings are flat, by option name. One that a checkpoint lacks is newer than it, and never differs.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from seqtrain.config.data import BatchOptions, SubwordSamplingOptions
from seqtrain.config.model import ModelOptions, ParameterOptions, PositionLimits
from seqtrain.config.multilingual import DirectionSamplingOptions
from seqtrain.config.optim import CriterionOptions, PrecisionOptions, ScheduleOptions, StopOptions
from seqtrain.config.options import flag_of, names_in

Settings = Mapping[str, Any]

_NO_EFFECT = {
    "arch",
    "checkpoint_activations",
    "data_buffer_size",
    "num_workers",
    "search_defaults",
}
_ARCHITECTURE = names_in(ModelOptions) - {
    *names_in(PositionLimits),
    *_NO_EFFECT,
    "dropout",
    "attention_dropout",
    "activation_dropout",
    "encoder_layerdrop",
    "decoder_layerdrop",
}
HARDWARE_SETTINGS = (names_in(BatchOptions, PrecisionOptions) | {"update_freq"}) - _NO_EFFECT
"""These shape a run too, but a job that is requeued on other devices has to change them."""
TRAINING_SETTINGS = {
    *names_in(ModelOptions, ParameterOptions, CriterionOptions, ScheduleOptions),
    *names_in(SubwordSamplingOptions, DirectionSamplingOptions),
    "seed",
    "truncate_source",
} - {*names_in(StopOptions), *HARDWARE_SETTINGS, *_NO_EFFECT}
"""What a run learns, and how."""


def changes(before: Settings, now: Settings, names: Iterable[str]) -> list[str]:
    """Such as "--lr 0.1 -> 0.2"."""
    return [
        f"{flag_of(name)} {_shown(before[name])} -> {_shown(now[name])}"
        for name in sorted(names)
        if name in before and name in now and before[name] != now[name]
    ]


def architecture_changes(before: Settings, now: Settings) -> list[str]:
    """Those after which the same weights compute something else, though their shapes may fit."""
    implied = {"share_decoder_input_output_embed"} if now.get("share_all_embeddings") else set()
    return changes(before, now, _ARCHITECTURE - implied)


def is_same_data(before: str, now: str) -> bool:
    """Fingerprints have a part for each directory of DIR1:DIR2. One that is missing fits any.

    Version 0.1 stored only the first part, and fairseq stores none.
    """
    parts = zip(before.split(":"), now.split(":"), strict=False)
    return all(old == new for old, new in parts if old and new)


def _shown(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
