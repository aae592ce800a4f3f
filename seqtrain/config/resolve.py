"""How `train`'s settings come about.

From strongest to weakest: flags, the --config file, the checkpoint's model, the recipe, the
architecture, the declared defaults.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from seqtrain.config.data import TokenizerOptions
from seqtrain.config.devices import environment_asks_for_bf16
from seqtrain.config.file import read_config
from seqtrain.config.model import architecture_defaults
from seqtrain.config.optim import PRECISION_SWITCHES
from seqtrain.config.options import declarations, flag_of
from seqtrain.config.parser import build, parse_given
from seqtrain.config.preprocess import CacheOptions, PreparationOptions
from seqtrain.config.recipes import RECIPES, leaves_recipe_open, recipe_values
from seqtrain.config.train import TrainSettings
from seqtrain.errors import InputError

_TEXT = [d.name for group in (PreparationOptions, CacheOptions) for d in declarations(group)]
_CODEC = {declaration.name for declaration in declarations(TokenizerOptions)}
_PRECISIONS = ("precision", *PRECISION_SWITCHES)
# A flag on the left answers the same question as a file's settings on the right, and wins.
_REPLACES: dict[str, Sequence[str]] = {
    "data": _TEXT,
    "trainpref": ["data"],
    "validpref": ["valid_size"],
    "valid_size": ["validpref"],
    "input_shapes": ["max_tokens", "batch_size"],
    "max_tokens": ["input_shapes"],
    "batch_size": ["input_shapes", "pack"],
    "cpu": ["tpu", "num_cores"],
    "tpu": ["cpu"],
    "num_cores": ["cpu"],
    **dict.fromkeys(_PRECISIONS, _PRECISIONS),
}


def parse_train_settings(argv: Sequence[str]) -> TrainSettings:
    flags = parse_given(TrainSettings, argv, "train")
    if "config" not in flags:
        return assemble_provisionally(flags)
    replaced = {name for flag, value in flags.items() if value for name in _REPLACES.get(flag, ())}
    in_file = read_config(TrainSettings, flags["config"], "train")
    if "trainpref" not in in_file:
        replaced -= _CODEC  # they then describe a data directory's text
    in_file = {name: in_file[name] for name in in_file if name not in {*flags, *replaced}}
    try:
        return assemble_provisionally({**in_file, **flags})
    except InputError as error:
        raise _with_origin(error, flags["config"], in_file) from None


def assemble_provisionally(given: Mapping[str, Any]) -> TrainSettings:
    """Before the data has chosen a recipe, flags need only suit one of the recipes, or none."""
    try:
        return assemble(given)
    except InputError:
        if not leaves_recipe_open(given):
            raise
    for recipe in RECIPES:
        with suppress(InputError):
            return assemble(given, {"recipe": recipe})
    return assemble(given, {"recipe": next(iter(RECIPES))})


def assemble(given: Mapping[str, Any], inherited: Mapping[str, Any] | None = None) -> TrainSettings:
    """`inherited` is what the checkpoint and the data imply, the choice of a recipe included."""
    inherited = inherited or {}
    recipe = given.get("recipe", inherited.get("recipe"))
    from_recipe = recipe_values(recipe, given) if recipe in RECIPES else {}
    if {**inherited, **given}.get("dropout") == 0:
        from_recipe.pop("rdrop_alpha", None)  # its two passes would be the same
    defaults = {**from_recipe, **inherited}
    defaults = {**architecture_defaults({**defaults, **given}), **defaults}
    try:
        settings = build(TrainSettings, given, defaults)
    except InputError as error:
        kept = {name: from_recipe[name] for name in from_recipe if name not in given}
        raise _with_origin(error, f"The recipe {recipe}", kept) from None
    if settings.wants_xla and environment_asks_for_bf16() and not settings.bf16:
        return assemble({**given, "bf16": True}, inherited)
    settings.as_assembled = settings.to_dict()
    return settings


def _with_origin(error: InputError, origin: str, values: Mapping[str, Any]) -> InputError:
    """Tell where the flags come from that an error names but the user did not type."""
    words = {word.strip(".,:") for word in error.problem.split()}
    named = [flag_of(name) for name in values if flag_of(name) in words]
    if not named:
        return error
    remedy = f"{error.remedy} {origin} sets {' and '.join(named)}.".lstrip()
    return InputError(error.problem, remedy, error.path, error.line)


def choices_in(settings: TrainSettings) -> dict[str, Any]:
    """What the user chose: on the command line, or by setting attributes afterwards."""
    for name in vars(settings).keys() - {field.name for field in dataclasses.fields(settings)}:
        raise InputError(f"train has no setting {name!r}.", "See `seqtrain train --help`.")
    before = settings.as_assembled or TrainSettings().to_dict()
    now = settings.to_dict()
    for declaration in declarations(TrainSettings):
        if now[declaration.name] != before[declaration.name]:
            declaration.check_type(now[declaration.name])
    return {name: now[name] for name in now if name in settings.given or now[name] != before[name]}


def choices_that_repeat(settings: TrainSettings) -> dict[str, Any]:
    """The user's choices, with all that a recipe or a checkpoint added written out."""
    values = settings.to_dict()
    # Some decoder sizes follow the encoder's, so a value is implied only if it is either way.
    implied = [
        {**TrainSettings().to_dict(), **architecture_defaults(chosen)}
        for chosen in (values, {"arch": settings.arch})
    ]
    unusual = {name for name in values if any(values[name] != other[name] for other in implied)}
    stated = {*settings.given, "arch", "optimizer"}  # an optimiser keeps a recipe from being chosen
    return {
        name: value
        for name, value in values.items()
        if value is not None
        and name not in ("config", "recipe")
        and (name in stated or (name in unusual and _may_be_given(settings, name)))
    }


def _may_be_given(settings: TrainSettings, name: str) -> bool:
    """False for a recipe's value that the user's flags left without meaning."""
    try:
        dataclasses.replace(settings, given=settings.given | {name}).validate()
    except InputError:
        return False
    return True
