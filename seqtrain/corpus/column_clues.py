"""What the name of a column, and a sample of its cells, say about the text in it."""

import re
from collections.abc import Mapping, Sequence

from seqtrain.corpus.rows import ReadContext, Row, Side
from seqtrain.text.language_names import exact_matches, is_common_language, loose_matches, normalize

MAX_HEADER_ROW = 10
"""A header may stand below titles, but no lower than this."""
PROVENANCE_NAMES = {"source", "src", "reference"}
"""A column with such a name may hold the text, or say where the text comes from."""

_TEXT_NAMES = {"text", "sentence"}
_ROW_NUMBER_NAMES = {"id", "no", "nr"}  # These are also Indonesian, Norwegian and Ndebele.
_SOURCE_NAMES = {"source", "src", "input", "original"}
_TARGET_NAMES = {"target", "tgt", "trg", "output", "translation", "reference"}
_SYSTEM_NAMES = {"hypothesis", "hyp", "prediction", "mt", "system", "output"}
# This matches a number, a time, an identifier with a digit, or a URL.
_CODE = re.compile(r"(?=.*\d)[\w.,:/#+%-]*[^\W_]%?|[\d./-]+ [\d:.+]+|https?://\S+", re.ASCII)
_LABEL = re.compile(r"[\w./-]*\w(?: [\w./-]*\w){0,2}", re.ASCII)
_LONGEST_CODE = 200


def candidates(names: Sequence[str], side: Side, *, single_side: bool = False) -> list[list[int]]:
    """Return the indices of the names that fit `side`, in groups from the best fit to the worst.

    If only a single side is read, a column that is just called `text` fits as a last resort.
    """
    if side.column:
        exact = [i for i, name in enumerate(names) if name == side.column]
        loose = [i for i, name in enumerate(names) if name.strip().lower() == side.column.lower()]
        return list(filter(None, [exact, loose]))

    def called(words: set[str]) -> list[int]:
        return [i for i, name in enumerate(names) if normalize(name) in words]

    exact, loose = exact_matches(names, side.language), loose_matches(names, side.language)
    groups = [loose, exact] if side.language in _ROW_NUMBER_NAMES else [exact, loose]
    if side.role == "system":
        groups = [called(_SYSTEM_NAMES), *groups, called(_TARGET_NAMES - {"reference"})]
    else:
        groups.append(called(_SOURCE_NAMES if side.role == "source" else _TARGET_NAMES))
    if single_side and not any(groups):
        groups = [[i for i, name in enumerate(names) if name.lower() in _TEXT_NAMES]]
    return list(filter(None, groups))


def names_every_side(names: Sequence[str], context: ReadContext) -> bool:
    return all(candidates(names, side, single_side=bool(context.only)) for side in context.sides)


def looks_like_header(names: Sequence[str]) -> bool:
    roles = _SOURCE_NAMES | _TARGET_NAMES
    return sum(normalize(name) in roles or is_common_language(name) for name in names) >= 2


def suggests_text(name: str) -> bool:
    name = name.lower()
    return name in _TEXT_NAMES or (is_common_language(name) and name not in _ROW_NUMBER_NAMES)


def find_named_header(rows: Sequence[Row], context: ReadContext) -> int | None:
    """Return the index of the row that names every side, if only one-cell titles are above it."""
    for index, (_, fields) in enumerate(rows[:MAX_HEADER_ROW]):
        if names_every_side(fields, context):
            return index
        if sum(bool(field.strip()) for field in fields) > 1:
            break
    return None


def non_text_columns(sample: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Map the name of each column that holds no sentences to a phrase for what it does hold."""
    contents, distinct = {}, {}
    for name, cells in sample.items():
        if not cells:
            continue
        values = [value for cell in cells if (value := cell.strip())]
        if not values:
            contents[name] = "only empty cells"
        elif sum(_is_code(value, name) for value in values) >= 0.9 * len(values):
            contents[name] = f"numbers or codes, such as {values[0][:40]!r}"
        else:
            distinct[name] = dict.fromkeys(values)
    most = max(map(len, distinct.values()), default=0)
    for name, labels in distinct.items():
        if 3 * len(labels) <= most and all(len(s) < 40 and _LABEL.fullmatch(s) for s in labels):
            contents[name] = f"a few labels, such as {next(iter(labels))!r}"
    return contents


def _is_code(value: str, column_name: str) -> bool:
    if len(value) <= 3 and value.isascii() and value.islower() and is_common_language(value):
        return True
    is_short = len(value) <= _LONGEST_CODE
    return is_short and (value == column_name.strip() or bool(_CODE.fullmatch(value)))
