"""A group of options and its values, which it checks against what the options declare."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from seqtrain.config.conditions import Condition, flag_of
from seqtrain.config.declarations import Declaration, by_name, declarations, names_in
from seqtrain.config.effects import Change, Changes, Effect
from seqtrain.errors import InputError
from seqtrain.urls import redact

GroupT = TypeVar("GroupT", bound="Options")


@dataclass(kw_only=True)
class Options:
    """A group of options. The first line of a subclass's docstring is its title in --help.

    A command's settings inherit from its groups, so they are flat. Each part of the program takes
    only the group that it reads.
    """

    affects: ClassVar[Effect]
    """The default effect of the options that this class declares. Subclasses do not inherit it."""
    examples: ClassVar[str] = ""
    """Command lines, which a command's -h and --help show."""
    common_flags: ClassVar[tuple[str, ...]] = ()
    """The options that -h lists, each with the first clause of its help."""

    given: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """The names of the options that the user set."""

    def __post_init__(self) -> None:
        for name in (d.name for d in declarations(type(self)) if d.spec.path):
            setattr(self, name, with_home(getattr(self, name)))

    def check(self) -> None:
        """Refuse what the declarations cannot express. Do not call super: every group's is run."""

    def validate(self, undecided: Collection[str] = ()) -> None:
        """Raise InputError unless the values go together.

        A rule is skipped if it reads an `undecided` option, which a recipe or a checkpoint may
        still set.
        """
        for declaration in declarations(type(self)):
            declaration.check_range(getattr(self, declaration.name))
        for declaration in declarations(type(self)):
            self._check_exclusions(declaration)
            self._check_needs(declaration, undecided)
        for group in reversed(type(self).__mro__):
            if "check" in vars(group) and names_in(group).isdisjoint(undecided):
                vars(group)["check"](self)

    def is_used(self, name: str) -> bool:
        """Whether the other options give this one a meaning."""
        needs = by_name(type(self))[name].needs
        return needs is None or not self._has_all(needs.names) or bool(needs.holds(self))

    def diff(self, before: Mapping[str, Any]) -> Changes:
        """Compare stored settings with these. An option that was not stored never differs.

        Nor does a URL whose password or signature has been renewed.
        """
        before, now = redact(dict(before)), redact(self.to_dict())
        return Changes(
            tuple(
                Change(name, before[name], now[name], declaration.effect)
                for name, declaration in sorted(by_name(type(self)).items())
                if name in before and before[name] != now[name] and self.is_used(name)
            )
        )

    def group(self, kind: type[GroupT]) -> GroupT:
        """Return a copy of the options that `kind` declares."""
        return dataclasses.replace(kind.from_dict(vars(self)), given=self.given & names_in(kind))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON would hold them."""
        return {name: _as_json(getattr(self, name)) for name in by_name(type(self))}

    @classmethod
    def from_dict(cls: type[GroupT], settings: Mapping[str, Any]) -> GroupT:
        """Make this group from stored settings, which may hold other groups too."""
        return cls(**{name: settings[name] for name in by_name(cls) if name in settings})

    def _has_all(self, names: Iterable[str]) -> bool:
        return all(name in by_name(type(self)) for name in names)

    def _is_set(self, name: str) -> bool:
        return self._has_all([name]) and by_name(type(self))[name].is_set_by(getattr(self, name))

    def _check_exclusions(self, declaration: Declaration) -> None:
        flag, remedy = declaration.flag, declaration.spec.advice or "Leave out one of them."
        for other in declaration.excludes if self._is_set(declaration.name) else ():
            if not isinstance(other, Condition):
                if self._is_set(other):
                    other_flag = by_name(type(self))[other].flag
                    raise InputError(f"{flag} and {other_flag} exclude each other.", remedy)
            elif self._has_all(other.names) and other.holds(self):
                raise InputError(f"{flag} does not work with {other.description}.", remedy)

    def _check_needs(self, declaration: Declaration, undecided: Collection[str]) -> None:
        name, needs, advice = declaration.name, declaration.needs, declaration.spec.advice
        if needs is None or name not in self.given or getattr(self, name) == declaration.default:
            return
        if self.is_used(name) or any(needed in undecided for needed in needs.names):
            return
        first, *others = needs.names
        if not others and first in self.given and getattr(self, first) is False:
            return  # --no-eval-bleu may switch off everything that a configuration file set up.
        if needs.is_choice:
            problem = (
                f"{declaration.flag} means nothing with {flag_of(first)} {getattr(self, first)}."
            )
            raise InputError(problem, advice or f"Leave it out, or use {needs.description}.")
        raise InputError(f"{declaration.flag} needs {needs.description}.", advice)


def override(
    settings: type[Options], weaker: Mapping[str, Any], stronger: Mapping[str, Any]
) -> dict[str, Any]:
    """Merge two sources of values. A stronger one also removes what it replaces or excludes."""
    known = by_name(settings)
    chosen = {name for name, value in stronger.items() if known[name].is_set_by(value)}
    replaced = {other for name in stronger if stronger[name] for other in known[name].spec.replaces}
    replaced.update(other for name in chosen for other in _excluded_names(known[name]))
    kept = {
        name: value
        for name, value in weaker.items()
        if name not in replaced and chosen.isdisjoint(_excluded_names(known[name]))
    }
    return {**kept, **stronger}


def _excluded_names(declaration: Declaration) -> list[str]:
    return [other for other in declaration.excludes if isinstance(other, str)]


def with_home(path: Any) -> Any:
    """Expand a ~ that no shell has seen: in a file, after `=`, in A:B or A,B, or from a program."""
    if isinstance(path, list):
        return [with_home(item) for item in path]
    if not isinstance(path, str):
        return path
    return re.sub(r"(?<![^:,])~[^/:,]*", lambda match: os.path.expanduser(match[0]), path)


def _as_json(value: Any) -> Any:
    return [_as_json(item) for item in value] if isinstance(value, list | tuple) else value
