"""How the settings of `train` come about. `resolve` gives the order of their sources."""

import dataclasses
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from seqtrain.config.checkpoint import LAST, CheckpointOptions
from seqtrain.config.data import BatchOptions, TokenizerOptions
from seqtrain.config.devices import DeviceOptions, environment_asks_for_bf16
from seqtrain.config.fairseq_families import family_of_choice
from seqtrain.config.file import read_config
from seqtrain.config.model import ARCHITECTURES, LayerSelection, architecture_defaults
from seqtrain.config.optim import PRECISION_SWITCHES
from seqtrain.config.options import Options, declarations, flag_of, names_in, with_home
from seqtrain.config.parser import parse_given
from seqtrain.config.plugins import load_user_dir
from seqtrain.config.preprocess import CacheOptions, PreparationOptions
from seqtrain.config.recipes import (
    AUTO,
    FINETUNE,
    FINETUNE_UNVALIDATED,
    leaves_recipe_open,
    recipe_values,
)
from seqtrain.config.sizing import Sizing
from seqtrain.config.train import TrainConfig, TrainSettings
from seqtrain.errors import InputError
from seqtrain.io import files

_PRECISIONS = ("precision", *PRECISION_SWITCHES)
# A flag on the left answers the same question as a file's settings on the right, and wins.
_REPLACES: dict[str, Collection[str]] = {
    "data": names_in(PreparationOptions, CacheOptions),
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
    """The flags over the --config file, resolved as far as they can be without the data."""
    flags = parse_given(TrainSettings, argv, "train")
    if "config" not in flags:
        return resolve(flags)
    load_user_dir(flags.get("user_dir"))  # the file may name its criterion
    in_file = read_config(TrainSettings, with_home(flags["config"]), "train")
    replaced = {name for flag, value in flags.items() if value for name in _REPLACES.get(flag, ())}
    if "trainpref" not in in_file:
        replaced -= names_in(TokenizerOptions)  # they then describe a data directory's text
    in_file = {name: in_file[name] for name in in_file if name not in {*flags, *replaced}}
    try:
        return resolve({**in_file, **flags})
    except InputError as error:
        raise _with_origin(error, flags["config"], in_file) from None


def resolve(
    given: Mapping[str, Any],
    inherited: Mapping[str, Any] | None = None,
    sizing: Sizing | None = None,
) -> TrainSettings:
    """Checked settings, from the strongest source to the weakest:

    1. `given`: the user's flags and configuration file
    2. `inherited`: the model of the checkpoint to start from, and the recipe that suits the job
    3. the recipe, which `sizing` completes if it is `auto`
    4. the architecture
    5. the declared defaults

    Until the recipe is chosen and complete, what it could mend is not refused.
    """
    load_user_dir(given.get("user_dir"))
    if environment_asks_for_bf16() and DeviceOptions.from_dict(given).wants_xla:
        given = {**given, "bf16": True}
    values = {**(inherited or {}), **given}
    arch = values.get("arch", "transformer")
    if arch not in ARCHITECTURES and ("arch" not in given or _has_sizes_in_a_checkpoint(given)):
        values["arch"] = "transformer"  # a plug-in's name, whose sizes the checkpoint spells out
    recipe, sized = values.get("recipe"), {}
    if sizing is not None:
        draft = _merged(given, values, recipe_values(recipe, given, sizing.model_values()))
        sized = sizing.values(draft)
    from_recipe = recipe_values(recipe, given, sized)
    if recipe == AUTO and sizing is None:
        del from_recipe["lr_scheduler"]  # it has no end yet
    if values.get("dropout") == 0 and "rdrop_alpha" not in given:
        values["rdrop_alpha"] = 0.0  # its two passes would be the same
    if recipe == FINETUNE and values.get("disable_validation"):
        from_recipe = {key: FINETUNE_UNVALIDATED.get(key, v) for key, v in from_recipe.items()}
    settings = _merged(given, values, from_recipe)

    if inherited is None and "arch" in given:
        settings.arch = arch  # as the user gave it, until the checkpoint is read
    is_open = sizing is None if recipe == AUTO else recipe is None and leaves_recipe_open(given)
    try:
        settings.validate(resolved=not is_open)
    except InputError as error:
        kept = [name for name in from_recipe if name not in given]
        raise _with_origin(error, f"The recipe {recipe}", kept) from None
    settings.as_parsed, settings.sized = settings.to_dict(), sized
    return settings


def _merged(
    given: Mapping[str, Any], chosen: Mapping[str, Any], from_recipe: Mapping[str, Any]
) -> TrainSettings:
    values = {**from_recipe, **chosen, **LayerSelection.from_dict(given).layer_counts}
    return TrainSettings(given=frozenset(given), **{**architecture_defaults(values), **values})


def _has_sizes_in_a_checkpoint(given: Mapping[str, Any]) -> bool:
    if family_of_choice("arch", given["arch"]):
        return False
    if given.get("finetune_from_model") or "restore_file" in given:
        return True
    return files.exists(files.join(CheckpointOptions.from_dict(given).save_dir, LAST))


def _with_origin(error: InputError, origin: str, names: Collection[str]) -> InputError:
    """Tell where the flags come from that an error names but the user did not type."""
    words = {word.strip(".,:") for word in error.problem.split()}
    named = [flag_of(name) for name in names if flag_of(name) in words]
    if not named:
        return error
    remedy = f"{error.remedy} {origin} sets {' and '.join(named)}.".lstrip()
    return InputError(error.problem, remedy, error.path, error.line)


def given_values(settings: TrainSettings) -> dict[str, Any]:
    """What the user chose: on the command line, or by setting attributes afterwards."""
    for name in vars(settings).keys() - {field.name for field in dataclasses.fields(settings)}:
        raise InputError(f"train has no setting {name!r}.", "See `seqtrain train --help`.")
    before = settings.as_parsed or TrainSettings().to_dict()
    now = settings.to_dict()
    for declaration in declarations(TrainSettings):
        if now[declaration.name] != before[declaration.name]:
            declaration.check_type(now[declaration.name])
    return {name: now[name] for name in now if name in settings.given or now[name] != before[name]}


def explicit_values(settings: TrainSettings) -> dict[str, Any]:
    """The user's choices, with all that a recipe or a checkpoint added written out."""
    values = settings.to_dict()
    # Some decoder sizes follow the encoder's, so a value is implied only if it is either way.
    implied = [
        {**TrainSettings().to_dict(), **architecture_defaults(chosen)}
        for chosen in (values, {"arch": settings.arch})
    ]
    added = {name for name in values if any(values[name] != other[name] for other in implied)}
    added -= settings.unused_in_any_group().keys()  # as flags, these would be refused
    # An optimiser keeps a recipe from being chosen.
    written = {*settings.given, *added, "arch", "optimizer"} - {"config", "recipe", "user_dir"}
    if settings.spm_vocab_size:
        written.add("spm_normalization")  # `read_config` takes a file without it for an older one
    return {name: value for name, value in values.items() if name in written and value is not None}


def grouped(settings: TrainSettings, prepared_data: str | None = None) -> TrainConfig:
    """`prepared_data` is the data directory that was made from --trainpref."""
    groups: dict[str, Any] = {
        name: settings.group(kind)
        for name, kind in typing.get_type_hints(TrainConfig).items()
        if typing.get_origin(kind) is None and issubclass(kind, Options)
    }
    groups["data"].data = prepared_data or settings.data
    groups["valid_batch"] = settings.validation_batches(settings.group(BatchOptions))
    return TrainConfig(
        **groups, flat=settings.to_dict(), explicit=explicit_values(settings), sized=settings.sized
    )
