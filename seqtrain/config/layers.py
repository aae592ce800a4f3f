"""How `train`'s settings come about.

From strongest to weakest: flags, the --config file, the checkpoint's model, the recipe, the
architecture, the declared defaults.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from seqtrain.config.file import read_config
from seqtrain.config.model import architecture_defaults
from seqtrain.config.parser import build, parse_given
from seqtrain.config.recipes import RECIPES, recipe_values
from seqtrain.config.train import TrainSettings

_XLA_BF16_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")


def parse_train_settings(argv: Sequence[str]) -> TrainSettings:
    given = parse_given(TrainSettings, argv, "train")
    if "config" in given:
        given = {**read_config(TrainSettings, given["config"], "train"), **given}
    settings = assemble(given)
    if settings.wants_xla and any(os.environ.get(name) == "1" for name in _XLA_BF16_VARIABLES):
        return assemble({**given, "bf16": True})
    return settings


def assemble(given: Mapping[str, Any], inherited: Mapping[str, Any] | None = None) -> TrainSettings:
    """`inherited` is what the checkpoint and the data imply, the choice of a recipe included."""
    inherited = inherited or {}
    recipe = given.get("recipe", inherited.get("recipe"))
    defaults = {**(recipe_values(recipe, given) if recipe in RECIPES else {}), **inherited}
    defaults = {**architecture_defaults({**defaults, **given}), **defaults}
    settings = build(TrainSettings, given, defaults)
    settings.as_assembled = settings.to_dict()
    return settings


def choices_in(settings: TrainSettings) -> dict[str, Any]:
    """What the user chose: on the command line, or by setting attributes afterwards."""
    before = settings.as_assembled or TrainSettings().to_dict()
    now = settings.to_dict().items()
    return {name: value for name, value in now if name in settings.given or value != before[name]}
