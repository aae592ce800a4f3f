"""Reads and writes settings as TOML, with one `name = value` line for each flag."""

import json
import re
import sys
from collections.abc import Mapping
from typing import Any

import tomli_w

from seqtrain.config.conditions import flag_of
from seqtrain.config.declarations import Declaration, declarations
from seqtrain.config.options import Options
from seqtrain.config.parser import opposite, unknown_flag, word_count, word_reader
from seqtrain.errors import InputError
from seqtrain.io.nested import parse_nested
from seqtrain.io.text import name_of, read_lines, uncached
from seqtrain.migrations import current_version, migrate
from seqtrain.urls import redact

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KIND = "configuration file"
_VERSION_KEY = "config_version"


def read_config(settings: type[Options], path: str, command: str) -> dict[str, Any]:
    """Return the file's options by name, checked as flags are."""
    with uncached(path) as source:  # It may hold credentials.
        lines = list(read_lines(source, name_of(path)))
    try:
        content = parse_nested(tomllib.loads, "\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        place = re.search(r" \(at line (\d+).*\)", str(error))
        number = min(int(place[1]), len(lines)) if place else len(lines)
        shown = redact(lines[number - 1])[:80]
        raise InputError(
            f"this is not TOML: {str(error).partition(' (at ')[0]}, in {shown!r}.",
            'Write one setting a line, as in: lr = 0.001, or arch = "transformer_small"',
            path,
            number,
        ) from None
    except ValueError as error:
        raise InputError(f"{error}.", "Write one plain setting a line.", path) from None
    # A file without a version was written by the user, and is read as the current version.
    content = migrate(_KIND, content, content.pop(_VERSION_KEY, current_version(_KIND)), path)

    given: dict[str, Any] = {}
    for key, value in content.items():
        try:
            name, setting = _setting(settings, key, value, command)
            if name in given:
                raise InputError(f"{flag_of(name)} is set a second time.", "Keep one of the lines.")
        except InputError as error:
            starts = re.compile(rf"""\s*[\["']*{re.escape(key)}["']?\s*[=\].]""")
            line = next((n for n, text in enumerate(lines, 1) if starts.match(text)), None)
            raise InputError(error.problem, error.remedy, path, line) from None
        if setting is not None:
            given[name] = setting
    return given


def _setting(settings: type[Options], key: str, value: Any, command: str) -> tuple[str, Any]:
    """Return the name and value of the option that one line sets. An empty list sets None."""
    name = key.lstrip("-").replace("-", "_")
    if name in ("config", "help"):
        raise InputError(f"{flag_of(name)} cannot be set in a configuration file.")
    if name == "user_dir":
        raise InputError(
            "--user-dir runs code, which a configuration file never does.",
            "Give it on the command line.",
        )
    by_name = _by_name(settings)
    negated = {opposite(d.name): d for d in declarations(settings) if d.is_switch}
    declaration = by_name.get(name) or negated.get(name)
    if declaration is None:
        if isinstance(value, dict):
            raise InputError(f"[{key}] is a table.", "Put all settings at the top level.")
        raise unknown_flag(settings, flag_of(name), command)
    if declaration.is_switch:
        if not isinstance(value, bool):
            raise InputError(f"{key} is {value!r}, but must be true or false.")
        return declaration.name, value if name in by_name else not value
    _check_kind(declaration, key, value)
    try:
        setting = _converted(declaration, value)
    except ValueError as error:
        raise InputError(f"{key}: {error}, found {value!r}.") from None
    declaration.check_range(setting)
    return declaration.name, setting


def _by_name(settings: type[Options]) -> dict[str, Declaration]:
    return {
        name.lstrip("-").replace("-", "_"): declaration
        for declaration in declarations(settings)
        for name in (declaration.name, *declaration.spec.aliases)
    }


def _check_kind(declaration: Declaration, key: str, value: Any) -> None:
    """Check the TOML type for a text option, whose reader would accept any value."""
    takes_array = declaration.is_list or declaration.spec.comma_separated
    items = value if isinstance(value, list) and takes_array else [value]
    for item in items:
        is_text = declaration.item_type is str and not declaration.choices
        if is_text and isinstance(item, bool | list):
            raise InputError(
                f"{key} is {json.dumps(item, default=str)}, but must be text in quotes."
            )
        if isinstance(item, str) and re.search(r"[\x00-\x1f]", item):
            raise InputError(
                f"{key} is {item!r}: between double quotes, a backslash starts an escape.",
                "Use single quotes, as in: save_dir = 'runs\\new'",
            )


def _converted(declaration: Declaration, value: Any) -> Any:
    """Parse the value with the option's reader, so that a file accepts every form of the flag."""
    read, count = word_reader(declaration), word_count(declaration)
    if isinstance(value, str) and declaration.spec.nargs:
        value = value.split()
    elif value == []:
        return None
    words = [_as_word(item) for item in (value if isinstance(value, list) else [value])]
    if not (declaration.is_list and count):
        return read(",".join(words))
    if not words or count not in ("+", len(words)):
        raise ValueError(f"expected {'one or more' if count == '+' else count} values")
    return [read(word) for word in words]


def _as_word(item: Any) -> str:
    if isinstance(item, dict):
        return json.dumps(item, default=str)
    return "x".join(map(str, item)) if isinstance(item, list) else str(item)


def config_text(values: Mapping[str, Any]) -> str:
    # A mapping may hold None, which TOML lacks, so it is written as the JSON that its flag takes.
    content = {name: json.dumps(v) if isinstance(v, dict) else v for name, v in values.items()}
    return tomli_w.dumps({_VERSION_KEY: current_version(_KIND), **redact(content)})
