"""Settings as TOML: one `name = value` for each flag."""

import json
import re
import sys
from collections.abc import Mapping
from typing import Any

from seqtrain.config.options import Declaration, Options, declarations, flag_of
from seqtrain.config.parser import is_switch, parse_given, word_count
from seqtrain.errors import InputError
from seqtrain.io.text import read_lines

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
_VERSION_KEY = "config_version"


def read_config(settings: type[Options], path: str, command: str) -> dict[str, Any]:
    """The file's options by name, checked as flags are."""
    lines = list(read_lines(path))
    try:
        table = tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        place = re.search(r" \(at line (\d+).*\)", str(error))
        number = min(int(place[1]), len(lines)) if place else len(lines)
        raise InputError(
            f"this is not TOML: {str(error).partition(' (at ')[0]}, in {lines[number - 1][:80]!r}.",
            'Write one setting a line, as in: lr = 0.001, or arch = "transformer_small"',
            path,
            number,
        ) from None
    if (version := table.pop(_VERSION_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
        problem = f"{_VERSION_KEY} is {version!r}, and this seqtrain reads {FORMAT_VERSION}."
        raise InputError(problem, "Upgrade seqtrain, or correct the line.", path)

    given: dict[str, Any] = {}
    for key, value in table.items():
        try:
            found = _setting(settings, key, value, command)
            for name in found.keys() & given.keys():
                raise InputError(f"{flag_of(name)} is set a second time.", "Keep one of the lines.")
        except InputError as error:
            starts = re.compile(rf"""\s*[\["']*{re.escape(key)}["']?\s*[=\].]""")
            line = next((n for n, text in enumerate(lines, 1) if starts.match(text)), None)
            raise InputError(error.problem, error.remedy, path, line) from None
        given.update(found)
    return given


def _setting(settings: type[Options], key: str, value: Any, command: str) -> dict[str, Any]:
    name = key.lstrip("-").replace("-", "_")
    flag, declaration = flag_of(name), _by_name(settings).get(name)
    if name in ("config", "help"):
        raise InputError(f"{flag} cannot stand in a configuration file.")
    if declaration is None:
        if isinstance(value, dict):
            raise InputError(f"[{key}] is a table.", "Put all settings at the top level.")
        found = parse_given(settings, [flag], command)  # refuses all but a switch's opposite
        if not name or not isinstance(value, bool):
            raise InputError(f"{key} is {value!r}, but must be true or false.")
        return dict.fromkeys(found, not value)
    if is_switch(declaration):
        if not isinstance(value, bool):
            raise InputError(f"{key} is {value!r}, but must be true or false.")
        return {declaration.name: value}
    _check_kind(declaration, key, value)
    if declaration.spec.positional:
        return {declaration.name: str(value)}
    found = parse_given(settings, _words(declaration, value), command)
    declaration.check_range(found.get(declaration.name))
    return found


def _by_name(settings: type[Options]) -> dict[str, Declaration]:
    return {
        name.lstrip("-").replace("-", "_"): declaration
        for declaration in declarations(settings)
        for name in (declaration.name, *declaration.spec.aliases)
    }


def _check_kind(declaration: Declaration, key: str, value: Any) -> None:
    """Any value can be spelled as text, so an option that takes text must look at its type."""
    joins_names = "," in str(declaration.spec.metavar)
    items = value if isinstance(value, list) and (declaration.is_list or joins_names) else [value]
    for item in items:
        if declaration.item_type is str and isinstance(item, bool | list):
            raise InputError(f"{key} is {_toml(item)}, but must be text in quotes.")
        if isinstance(item, str) and re.search(r"[\x00-\x1f]", item):
            raise InputError(
                f"{key} is {item!r}: between double quotes, a backslash starts an escape.",
                "Use single quotes, as in: save_dir = 'runs\\new'",
            )


def _words(declaration: Declaration, value: Any) -> list[str]:
    """The command line that says the same."""
    flag = declaration.flag
    if isinstance(value, str) and declaration.spec.nargs:
        return [flag, *value.split()]
    if not isinstance(value, list):
        return [f"{flag}={json.dumps(value, default=str) if isinstance(value, dict) else value}"]
    items = ["x".join(map(str, item)) if isinstance(item, list) else str(item) for item in value]
    if not items:
        return []
    return [flag, *items] if word_count(declaration) else [f"{flag}={','.join(items)}"]


def config_text(values: Mapping[str, Any]) -> str:
    lines = [f"{name} = {_toml(value)}" for name, value in values.items()]
    return "\n".join([f"{_VERSION_KEY} = {FORMAT_VERSION}", *lines, ""])


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return _toml(json.dumps(value))
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")
