"""Chooses the columns of a table, or the keys of records, by their names and what they hold."""

import re
from collections.abc import Mapping, Sequence

from seqtrain.corpus.rows import ReadContext, Side, quote_names
from seqtrain.errors import InputError
from seqtrain.text import language_names

SAMPLE_ROWS = 1000
"""How many records show what a column holds."""

_ROLE_NAMES = {
    "source": {"source", "src", "input", "original"},
    "target": {"target", "tgt", "trg", "output", "translation", "reference"},
    "system": {"hypothesis", "hyp", "prediction", "mt", "system", "output"},
}
_ALSO_PROVENANCE = {"source", "src", "reference"}
_JUST_TEXT = ("text", "sentence")
_ALSO_ROW_NUMBER = {"id", "no", "nr"}  # Indonesian, Norwegian and Ndebele
# A number, a time, an identifier with a digit, or an address.
_CODE = re.compile(r"(?=.*\d)[\w.,:/#+%-]*[^\W_]%?|[\d./-]+ [\d:.+]+|https?://\S+", re.ASCII)
_LABEL = re.compile(r"[\w./-]*\w(?: [\w./-]*\w){0,2}", re.ASCII)
_LONGEST_CODE = 200


def candidates(names: Sequence[str], side: Side) -> list[list[int]]:
    """The names that could stand for `side`, in groups from the best fit to the worst."""
    if side.column:
        exact = [i for i, name in enumerate(names) if name == side.column]
        loose = [i for i, name in enumerate(names) if name.strip().lower() == side.column.lower()]
        return list(filter(None, [exact, loose]))
    exact = language_names.exact_matches(names, side.language)
    loose = language_names.loose_matches(names, side.language)
    groups = [loose, exact] if side.language in _ALSO_ROW_NUMBER else [exact, loose]
    if side.role == "system":
        groups = [_named(names, _ROLE_NAMES["system"]), *groups]
    role_names = _ROLE_NAMES["source" if side.role == "source" else "target"]
    groups.append(
        _named(names, role_names - {"reference"} if side.role == "system" else role_names)
    )
    return list(filter(None, groups))


def _named(names: Sequence[str], wanted: set[str]) -> list[int]:
    return [index for index, name in enumerate(names) if language_names.normalize(name) in wanted]


def _fitting(names: Sequence[str], side: Side, context: ReadContext) -> list[list[int]]:
    groups = candidates(names, side)
    if context.only and not side.column and not groups:  # as in the JSON that `translate` writes
        groups = [[i for i, name in enumerate(names) if name.lower() in _JUST_TEXT]]
    return list(filter(None, groups))


def names_every_side(names: Sequence[str], context: ReadContext) -> bool:
    return all(_fitting(names, side, context) for side in context.sides)


def look_like_header(names: Sequence[str]) -> bool:
    known = language_names.common_names().union(_ROLE_NAMES["source"], _ROLE_NAMES["target"])
    return sum(language_names.normalize(name) in known for name in names) >= 2


def numbered_columns(context: ReadContext) -> list[int]:
    """From 0; none unless the user chose every column by its number."""
    columns = [side.column or "" for side in context.sides]
    return [int(column) - 1 for column in columns] if all(map(str.isdecimal, columns)) else []


def without_sentences(sample: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The columns of `sample` that hold something else, each with a phrase for what that is."""
    found, distinct = {}, {}
    for name, cells in sample.items():
        if not cells:
            continue
        values = [value for cell in cells if (value := cell.strip())]
        if not values:
            found[name] = "only empty cells"
        elif sum(_is_code(value, name) for value in values) >= 0.9 * len(values):
            found[name] = f"numbers or codes, such as {values[0][:40]!r}"
        else:
            distinct[name] = dict.fromkeys(values)
    most = max(map(len, distinct.values()), default=0)
    for name, labels in distinct.items():
        if 3 * len(labels) <= most and all(len(s) < 40 and _LABEL.fullmatch(s) for s in labels):
            found[name] = f"a few labels, such as {next(iter(labels))!r}"
    return found


def _is_code(value: str, name: str) -> bool:
    if len(value) > _LONGEST_CODE:
        return False
    is_language = value == name.strip() or (
        len(value) <= 3 and value in language_names.common_names()
    )
    return is_language or bool(_CODE.fullmatch(value))


def choose_columns(
    names: Sequence[str], unfit: Mapping[str, str], context: ReadContext, path: str, line: int
) -> list[int] | None:
    """An index for each side, if the names give just one. `unfit` is from `without_sentences`."""
    chosen = []
    for side in context.sides:
        groups = _fitting(names, side, context)
        if groups and not side.column and (context.with_target or side.role == "source"):
            name = names[groups[0][0]]
            groups = [
                fit for group in groups if (fit := [i for i in group if names[i] not in unfit])
            ]
            if not groups:
                problem = (
                    f"the column {name!r} is named like {side.name}, but holds {unfit[name]}, "
                    f"and no sentences. The columns are {quote_names(names)}."
                )
                raise InputError(problem, context.how_to_choose, path, line)
        if not groups or len(groups[0]) > 1 or groups[0][0] in chosen:
            return None
        chosen.append(groups[0][0])
    if not context.options.columns:
        _check_roles(names, chosen, unfit, context, path, line)
    return chosen


def _check_roles(
    names: Sequence[str],
    chosen: list[int],
    unfit: Mapping[str, str],
    context: ReadContext,
    path: str,
    line: int,
) -> None:
    """Beside columns that are named after languages, `source` may tell where a pair is from."""
    sides = zip(chosen, context.sides, strict=True)
    by_role = [
        names[i] for i, side in sides if not language_names.is_named(names[i], side.language)
    ]
    others = [name for i, name in enumerate(names) if i not in chosen and name not in unfit]
    if len(by_role) == 2:
        check_direction(path, context)
    if len(by_role) == len(chosen):  # Then only a column such as `text` or `English` casts doubt.
        known = language_names.common_names().union(_JUST_TEXT) - _ALSO_ROW_NUMBER
        others = [name for name in others if name.lower() in known]
    for name in by_role:
        if others and language_names.normalize(name) in _ALSO_PROVENANCE:
            problem = (
                f"the column {name!r} may hold the text or tell where it is from; there is also "
                f"text in {quote_names(others)}."
            )
            raise InputError(problem, context.how_to_choose, path, line)


def check_direction(path: str, context: ReadContext) -> None:
    """For columns that do not name their languages: the file's name, or else its folder's, may."""
    source, target = context.source_lang, context.target_lang
    for name in path.split("/")[:-3:-1]:
        if language_names.names_direction(name, source, target):
            return
        if language_names.names_direction(name, target, source):
            context.warn(
                path,
                f"its name has {target} before {source}, but its first or source column is read "
                f"as {source}. If that is the wrong way round, swap them, as with --columns 2 1; "
                "any --columns ends this warning.",
            )
            return
