"""Settings as TOML: one `name = value` for each flag."""

import dataclasses
import json
import re
import sys
from collections.abc import Collection
from typing import Any

from seqtrain.config.options import Declaration, Options, declarations, flag_of
from seqtrain.config.parser import is_switch, parse_given, word_count
from seqtrain.errors import InputError
from seqtrain.text.lines import read_lines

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
        raise InputError(
            f"this is not TOML: {str(error).partition(' (at ')[0]}.",
            'Write one setting a line, as in: lr = 0.001, or arch = "transformer_small"',
            path,
            int(place[1]) if place else len(lines),
        ) from None
    if table.pop(_VERSION_KEY, FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError("a newer seqtrain wrote this file.", "Upgrade seqtrain.", path)

    known = {declaration.name: declaration for declaration in declarations(settings)}
    given: dict[str, Any] = {}
    for key, value in table.items():
        try:
            found = parse_given(settings, _words(key, value, known), command)
            for name in found:
                known[name].check_range(found[name])
        except InputError as error:
            starts = re.compile(rf"""\s*[\["']*{re.escape(key)}["']?\s*[=\].]""")
            line = next((n for n, text in enumerate(lines, 1) if starts.match(text)), None)
            raise InputError(error.problem, error.remedy, path, line) from None
        given.update(found)
    return given


def _words(key: str, value: Any, known: dict[str, Declaration]) -> list[str]:
    """The command line that says the same."""
    name = key.lstrip("-").replace("-", "_")
    flag, declaration = flag_of(name), known.get(name)
    if name in ("config", "help"):
        raise InputError(f"{flag} cannot stand in a configuration file.")
    if declaration is None:
        if isinstance(value, dict):
            raise InputError(f"[{key}] is a table.", "Put all settings at the top level.")
        return [flag] if value is True else [f"{flag}={value}"]
    if is_switch(declaration):
        if not isinstance(value, bool):
            raise InputError(f"{key} is {value!r}, but must be true or false.")
        return [flag] if value else [] if name.startswith("no_") else [flag_of(f"no_{name}")]
    if declaration.spec.positional:
        return [str(value)]
    if not isinstance(value, list):
        return [f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"]
    items = ["x".join(map(str, item)) if isinstance(item, list) else str(item) for item in value]
    if not items:
        return []
    return [flag, *items] if word_count(declaration) else [f"{flag}={','.join(items)}"]


def config_text(settings: Options, baseline: Options, always: Collection[str]) -> str:
    """A file that gives `settings` again: the user's choices, and what differs from `baseline`."""
    defaults = baseline.to_dict()
    lines = [f"{_VERSION_KEY} = {FORMAT_VERSION}"]
    for name, value in settings.to_dict().items():
        if value is None or name in ("config", "recipe"):
            continue
        chosen = name in settings.given or name in always
        if chosen or (value != defaults[name] and _may_be_given(settings, name)):
            lines.append(f"{name} = {_toml(value)}")
    return "\n".join(lines) + "\n"


def _may_be_given(settings: Options, name: str) -> bool:
    """False for a recipe's value that the user's flags left without meaning."""
    try:
        dataclasses.replace(settings, given=settings.given | {name}).validate()
    except InputError:
        return False
    return True


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return _toml(json.dumps(value))
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
