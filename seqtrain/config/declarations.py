"""How an option is declared: as a typed field of a group, with its default, help and rules."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal

from seqtrain.config.conditions import Condition, any_of, flag_of
from seqtrain.config.effects import Effect
from seqtrain.config.fairseq_families import SCOPE, family_of_choice
from seqtrain.errors import InputError

REQUIRED: Any = dataclasses.MISSING
_LARGEST_COUNT = 10**18  # numpy and torch hold a count in 64 bits


@dataclass(frozen=True)
class Spec:
    """Everything about an option that its field's annotation and default do not say."""

    help: str

    # How it is spelled
    aliases: Sequence[str] = ()
    metavar: str | tuple[str, ...] | None = None
    path: str | None = None
    """The metavar of an option that names a file or a directory."""
    output: bool = False
    """Whether the command writes to that path, which then must not replace an input."""
    parse: Callable[[str], Any] | None = None
    """A function that reads one word of the command line, or raises ValueError with the reason."""
    nargs: int | str | None = None
    bare: Any = None
    """The value of the flag when it is given without one."""
    positional: bool = False
    comma_separated: bool = False
    """Whether its text is a list of names, which a configuration file may give as an array."""
    internal: bool = False
    """Whether only stored runs set it, so that it has no flag."""

    # Which values it takes
    choices: Sequence[str] = ()
    """The choices, where they are not known when its Literal would be written."""
    at_least: float | None = None
    above: float | None = None
    below: float | None = None
    at_most: float | None = None

    # How it goes with other options. A name stands for the condition that this option is set.
    needs: str | Condition | None = None
    """Without this, the option means nothing: it is refused from a user, and ignored otherwise."""
    excludes: str | Condition | Sequence[str | Condition] = ()
    """Setting both is refused. A flag removes an excluded option from the file or the recipe."""
    replaces: Sequence[str] = ()
    """These options answer the same question, so a flag removes them from the file or recipe."""
    advice: str = ""
    """A sentence for the error when `needs` or `excludes` is broken."""
    affects: Effect | None = None
    """What a change means for a resumed run. The default is the group's `affects`."""


def option(default: Any, help: str, **spec: Any) -> Any:
    """Declare an option. `spec` takes the other fields of Spec."""
    metadata = {"spec": Spec(help, **spec)}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def no_op(default: Any, reason: str, **spec: Any) -> Any:
    """Declare an option that is accepted and changes nothing."""
    return option(default, f"no effect: {reason}", affects=Effect.NONE, **spec)


@dataclass(frozen=True)
class Declaration:
    name: str
    group: str
    type: Any
    """The annotation, without `| None`."""
    default: Any
    spec: Spec
    effect: Effect

    @property
    def flag(self) -> str:
        return self.name.upper() if self.spec.positional else flag_of(self.name)

    @property
    def is_list(self) -> bool:
        return typing.get_origin(self.type) is list

    @property
    def is_switch(self) -> bool:
        return self.type is bool and self.spec.bare is None

    @property
    def item_type(self) -> Any:
        return typing.get_args(self.type)[0] if self.is_list else self.type

    @property
    def choices(self) -> tuple[str, ...]:
        literal = typing.get_origin(self.item_type) is Literal
        return typing.get_args(self.item_type) if literal else tuple(self.spec.choices)

    @cached_property
    def needs(self) -> Condition | None:
        return any_of(needs) if isinstance(needs := self.spec.needs, str) else needs

    @cached_property
    def excludes(self) -> Sequence[str | Condition]:
        excludes = self.spec.excludes
        return [excludes] if isinstance(excludes, str | Condition) else excludes

    def is_set_by(self, value: Any) -> bool:
        """Whether this value turns the option on. Its default, 0 and False do not."""
        return bool(value) and value != self.default

    def check_type(self, value: Any) -> None:
        """Check a value that a program has set, and that no parser has seen."""
        if value is None and self.default is None:
            return
        item_type = str if self.choices else typing.get_origin(self.item_type) or self.item_type
        accepted = (int, float) if item_type is float else item_type
        items = value if isinstance(value, list) else [value]
        if isinstance(value, list) != self.is_list or not all(
            isinstance(item, accepted) for item in items
        ):
            wanted = ("a list of " if self.is_list else "of type ") + item_type.__name__
            raise InputError(f"{self.name} is {value!r}, but must be {wanted}.")

    def check_range(self, value: Any) -> None:
        spec = self.spec
        most = _LARGEST_COUNT if self.item_type is int and spec.at_most is None else spec.at_most
        for item in value if isinstance(value, list) else [value]:
            if item is None:
                continue
            if self.choices and item not in self.choices:
                wanted = "one of " + ", ".join(self.choices)
                if family := family_of_choice(self.name, item):
                    problem = f"{self.flag} {item} belongs to fairseq's {family}."
                    raise InputError(problem, f"{SCOPE} Here {self.flag} must be {wanted}.")
            elif spec.at_least is not None and not item >= spec.at_least:
                wanted = f"at least {spec.at_least:g}"
            elif spec.above is not None and not item > spec.above:
                wanted = f"above {spec.above:g}"
            elif spec.below is not None and not item < spec.below:
                wanted = f"below {spec.below:g}"
            elif most is not None and not item <= most:
                wanted = f"at most {most:,.0f}" if self.item_type is int else f"at most {most:g}"
            else:
                continue
            raise InputError(f"{self.flag} is {item!r}, but must be {wanted}.")


def declarations(settings: type) -> tuple[Declaration, ...]:
    """Return every option of a settings class, group by group in the order of its bases."""
    return tuple(by_name(settings).values())


def by_name(settings: type) -> dict[str, Declaration]:
    return _by_name(settings)  # mypy takes a dataclass for unhashable, so this hides the cache.


def names_in(*groups: type) -> frozenset[str]:
    return frozenset(name for group in groups for name in by_name(group))


@cache
def _by_name(settings: type) -> dict[str, Declaration]:
    found: dict[str, Declaration] = {}
    for group in settings.__mro__:
        for declaration in _declared_in(group):
            found.setdefault(declaration.name, declaration)
    return found


def _declared_in(group: type) -> Iterator[Declaration]:
    fields = vars(group).get("__dataclass_fields__", {})
    for name, hint in inspect.get_annotations(group, eval_str=True).items():
        if name not in fields or "spec" not in fields[name].metadata:
            continue
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hint = next(part for part in typing.get_args(hint) if part is not type(None))
        factory, spec = fields[name].default_factory, fields[name].metadata["spec"]
        default = fields[name].default if factory is dataclasses.MISSING else factory()
        title = (group.__doc__ or "").splitlines()[0].rstrip(".")
        effect = vars(group).get("affects", Effect.NONE) if spec.affects is None else spec.affects
        yield Declaration(name, title, hint, default, spec, effect)
