"""How an option is declared: as a typed field of a group, with its default and its help."""

import dataclasses
import inspect
import os
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Literal, TypeVar

from seqtrain.config.fairseq_families import SCOPE, family_of_choice
from seqtrain.errors import InputError

REQUIRED: Any = dataclasses.MISSING
GroupT = TypeVar("GroupT", bound="Options")
_LARGEST_COUNT = 10**18  # with room to spare in the 64 bits that numpy and torch have for one
_PATH_METAVARS = ("FILE", "DIR", "PATH", "P", "RECORD", "RUN")


@dataclass(frozen=True)
class Spec:
    """What the annotation of a field does not say about its option."""

    help: str
    aliases: Sequence[str] = ()
    metavar: str | tuple[str, ...] | None = None
    parse: Callable[[str], Any] | None = None
    """Reads one word of the command line; raises ValueError with the reason."""
    nargs: int | str | None = None
    bare: Any = None
    """The value of a flag that is given without one."""
    positional: bool = False
    choices: Sequence[str] = ()
    """For a choice that no Literal can list."""
    at_least: float | None = None
    above: float | None = None
    below: float | None = None
    at_most: float | None = None


def option(default: Any, help: str, **spec: Any) -> Any:
    """Declare an option. `spec` takes the other fields of Spec."""
    metadata = {"spec": Spec(help, **spec)}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def unused_under(
    flag: str, chosen: str, users: Mapping[str, Sequence[str]]
) -> dict[str, InputError]:
    """For `Options.unused`. `users` lists, for each option, the choices of `flag` that read it."""
    return {
        name: InputError(
            f"{flag_of(name)} means nothing with {flag} {chosen}.",
            f"Leave it out, or use {flag} {' or '.join(choices)}.",
        )
        for name, choices in users.items()
        if chosen not in choices
    }


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Declaration:
    name: str
    group: str
    type: Any
    """The annotation, without `| None`."""
    default: Any
    spec: Spec

    @property
    def flag(self) -> str:
        return self.name.upper() if self.spec.positional else flag_of(self.name)

    @property
    def is_list(self) -> bool:
        return typing.get_origin(self.type) is list

    @property
    def item_type(self) -> Any:
        return typing.get_args(self.type)[0] if self.is_list else self.type

    @property
    def choices(self) -> tuple[str, ...]:
        literal = typing.get_origin(self.item_type) is Literal
        return typing.get_args(self.item_type) if literal else tuple(self.spec.choices)

    @property
    def is_path(self) -> bool:
        return self.item_type is str and (
            self.spec.positional or self.spec.metavar in _PATH_METAVARS
        )

    def check_type(self, value: Any) -> None:
        """For a value that a program has set, and that no reader has seen."""
        if value is None and self.default is None:
            return
        item_type = str if self.choices else typing.get_origin(self.item_type) or self.item_type
        accepted = (int, float) if item_type is float else item_type
        items = value if isinstance(value, list) else [value]
        if isinstance(value, list) != self.is_list or not all(
            isinstance(x, accepted) for x in items
        ):
            wanted = ("a list of " if self.is_list else "of type ") + item_type.__name__
            raise InputError(f"{self.name} is {value!r}, but must be {wanted}.")

    def check_range(self, value: Any) -> None:
        spec = self.spec
        is_count = self.item_type is int and self.name != "seed"
        most = _LARGEST_COUNT if is_count and spec.at_most is None else spec.at_most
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


@dataclass(kw_only=True)
class Options:
    """A group of options. The first line of a subclass's docstring is its title in --help.

    A command's settings inherit from its groups, so they are flat. Each part of the program takes
    only the group that it reads. Every group's own `check`, `check_resolved` and `unused` run, so
    none of them calls super().
    """

    examples: ClassVar[str] = ""
    common_flags: ClassVar[tuple[str, ...]] = ()
    """A command's --help opens with these two, where it has them."""

    given: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """The names that the user chose, as opposed to defaults."""

    def __post_init__(self) -> None:
        for name in (d.name for d in declarations(type(self)) if d.is_path):
            setattr(self, name, with_home(getattr(self, name)))

    def check(self) -> None:
        """Refuse combinations that cannot work."""

    def check_resolved(self) -> None:
        """Refuse those that a recipe could still mend. It runs once the recipe is known."""

    def unused(self) -> dict[str, InputError]:
        """The options that mean nothing beside the others' values, and the error for giving one."""
        return {}

    def validate(self, *, resolved: bool = True) -> None:
        for declaration in declarations(type(self)):
            declaration.check_range(getattr(self, declaration.name))
        for check in self._of_each_group("check"):
            check(self)
        if not resolved:
            return
        for name, error in self.unused_in_any_group().items():
            if name in self.given:
                raise error
        for check in self._of_each_group("check_resolved"):
            check(self)

    def unused_in_any_group(self) -> dict[str, InputError]:
        found = (unused(self) for unused in self._of_each_group("unused"))
        return {name: error for errors in found for name, error in errors.items()}

    def _of_each_group(self, method: str) -> list[Callable[..., Any]]:
        groups = reversed(type(self).__mro__)
        return [vars(group)[method] for group in groups if method in vars(group)]

    def group(self, kind: type[GroupT]) -> GroupT:
        """A copy of the options that `kind` declares."""
        return dataclasses.replace(kind.from_dict(vars(self)), given=self.given & names_in(kind))

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON would hold them."""
        return {d.name: _plain(getattr(self, d.name)) for d in declarations(type(self))}

    @classmethod
    def from_dict(cls: type[GroupT], settings: Mapping[str, Any]) -> GroupT:
        """This group, out of stored settings that may hold other groups too."""
        return cls(**{d.name: settings[d.name] for d in declarations(cls) if d.name in settings})


def with_home(path: Any) -> Any:
    """Expands the ~ that no shell has: in a file, after `=`, in A:B or A,B, and from a program."""
    if isinstance(path, list):
        return [with_home(item) for item in path]
    # Version 0.1 made a folder named ~, in which a stopped run may lie.
    if not isinstance(path, str) or "~" not in path or (path != "~" and os.path.exists(path)):
        return path
    return re.sub(r"(?<![^:,])~[^/:,]*", lambda match: os.path.expanduser(match[0]), path)


def _plain(value: Any) -> Any:
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def names_in(*groups: type) -> frozenset[str]:
    return frozenset(declaration.name for group in groups for declaration in declarations(group))


def declarations(settings: type) -> tuple[Declaration, ...]:
    """Every option of a settings class, group by group in the order of its bases."""
    return _declarations(settings)  # behind a plain signature, as mypy finds dataclasses unhashable


@cache
def _declarations(settings: type) -> tuple[Declaration, ...]:
    found: dict[str, Declaration] = {}
    for group in settings.__mro__:
        for declaration in _declared_in(group):
            found.setdefault(declaration.name, declaration)
    return tuple(found.values())


def _declared_in(group: type) -> Iterator[Declaration]:
    fields = vars(group).get("__dataclass_fields__", {})
    for name, hint in inspect.get_annotations(group, eval_str=True).items():
        if name not in fields or "spec" not in fields[name].metadata:
            continue
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hint = next(part for part in typing.get_args(hint) if part is not type(None))
        factory = fields[name].default_factory
        default = fields[name].default if factory is dataclasses.MISSING else factory()
        title = (group.__doc__ or "").splitlines()[0].rstrip(".")
        yield Declaration(name, title, hint, default, fields[name].metadata["spec"])
