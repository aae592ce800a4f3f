"""What the options declare is complete, and is enforced for every one of them."""

import pytest

from seqtrain.cli.commands import COMMANDS
from seqtrain.config.declarations import by_name, declarations, names_in
from seqtrain.config.train import TrainSettings
from seqtrain.errors import InputError

SETTINGS = [command.settings for command in COMMANDS.values()]
DECLARED = {(d.name, d.group, d.spec.help): d for kind in SETTINGS for d in declarations(kind)}


def other_value(option):
    """A value that is in range, and that sets the option."""
    if option.type is bool:
        return not option.default
    if option.choices:
        item = next(choice for choice in option.choices if choice != option.default)
    else:
        item = {int: 7, float: -0.5 if option.spec.at_most == 0 else 0.25}.get(
            option.item_type, "x"
        )
    return [item] if option.is_list else item


def test_each_group_of_train_says_what_a_change_means_for_a_resumed_run():
    for group in TrainSettings.__mro__:
        own = [d for d in declarations(group) if d.name in vars(group).get("__annotations__", ())]
        assert "affects" in vars(group) or all(d.spec.affects is not None for d in own), group


def test_every_rule_names_options_that_some_command_has_together():
    for option in DECLARED.values():
        rules = [*option.excludes, *option.spec.replaces, *filter(None, [option.needs])]
        for rule in rules:
            names = {option.name, *([rule] if isinstance(rule, str) else rule.names)}
            assert any(names <= names_in(kind) for kind in SETTINGS), (option.name, rule)


def error_of(values):
    with pytest.raises(InputError) as caught:
        TrainSettings(given=frozenset(values), **values).validate()
    return str(caught.value)


@pytest.mark.parametrize(
    "option",
    [d for d in declarations(TrainSettings) if d.needs and not TrainSettings().is_used(d.name)],
    ids=lambda option: option.name,
)
def test_an_option_without_what_it_needs_is_refused(option):
    assert error_of({option.name: other_value(option)}).startswith(option.flag)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        (option.name, other)
        for option in declarations(TrainSettings)
        for other in option.excludes
        if isinstance(other, str) and other in names_in(TrainSettings)
    ],
)
def test_options_that_exclude_each_other_are_refused_together(name, other):
    options = by_name(TrainSettings)
    values = {each: other_value(options[each]) for each in (name, other)}
    with pytest.raises(InputError, match=f"{options[name].flag} and {options[other].flag} exclude"):
        TrainSettings(**values).validate()
