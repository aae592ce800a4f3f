"""Chooses which column of a file holds each side. No other module makes this choice.

A column is a column of a table, a key of a record, a language of a translation unit, or a version
of a test set. Each `choose_` method returns one column for each side, and logs its choice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from seqtrain.corpus import column_clues as clues
from seqtrain.corpus.formats.wmt import TestSet, Version
from seqtrain.corpus.rows import ReadContext, Role, Row, Side, quote_names
from seqtrain.errors import InputError
from seqtrain.text import language_names
from seqtrain.text.identify import direction_in_text
from seqtrain.text.language_names import is_language, is_named

_XLIFF_TAGS = ("source", "target")
_VERSION_KINDS = {"source": ["src", "ref"], "target": ["ref", "src"], "system": ["hyp"]}
_OTHER_ROLE: dict[Role, Role] = {"source": "target", "target": "source", "system": "system"}
_LANGUAGE_SAMPLE = 200


@dataclass
class ColumnChooser:
    context: ReadContext
    path: str
    _non_text: dict[str, str] = field(default_factory=dict)
    _sample: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def inspect(self, sample: Mapping[str, Sequence[str]]) -> None:
        """Find the columns that hold no sentences, from the first cells of each."""
        self._sample = sample
        if self.context.expects_sentences:
            self._non_text = clues.non_text_columns(sample)

    def error(self, problem: str, line: int | None = None) -> InputError:
        return InputError(problem, self.context.how_to_choose, self.path, line)

    def find_header(self, rows: list[Row]) -> int | None:
        """Return the index of the header among the first rows of a table, if there is one."""
        context, first = self.context, rows[0][1]
        if context.options.header is False:
            return None
        if self._numbered():
            # A language code that the rows below repeat is data, not a name.
            below = [row for _, row in rows[1:] if row != first]
            names = [s for i, s in enumerate(first) if all(row[i : i + 1] != [s] for row in below)]
            names = self._understood(names)
            by_language = (clues.candidates(names, s._replace(column=None)) for s in context.sides)
            is_header = context.options.header or clues.looks_like_header(names) or all(by_language)
            return 0 if is_header or self._has_plain_header(rows) else None
        top = [(line, self._understood(row)) for line, row in rows[: clues.MAX_HEADER_ROW]]
        if (index := clues.find_named_header(top, context)) is not None:
            return index
        if context.options.header:
            return 0
        names = top[0][1]
        if clues.looks_like_header(names) or any(clues.candidates(names, s) for s in context.sides):
            raise self._unclear_header(rows[0])
        return 0 if self._has_plain_header(rows) else None

    def choose_in_table(self, first: Row, is_header: bool, body: list[list[str]]) -> list[int]:
        """Choose by the numbers in --columns, or by the header, or take the only two columns."""
        context, (line, fields) = self.context, first
        names = fields if is_header else [f"column {i + 1}" for i in range(len(fields))]
        if not (chosen := self._numbered(len(names))):
            self.inspect({s: [r[i] for r in body if i < len(r)] for i, s in enumerate(names)})
        if not chosen and is_header and clues.names_every_side(self._understood(names), context):
            chosen = self._by_name(names, line)
            if not chosen and not context.options.header:
                raise self._unclear_header(first)
        chosen = chosen or self._by_position(first, names, body)
        self._count_unnamed(chosen, names)
        places = [f"column {i + 1}" + (f" ({names[i]!r})" if is_header else "") for i in chosen]
        context.log_choice(self.path, places)
        return chosen

    def choose_keys(self, keys: tuple[str, ...], line: int) -> list[str]:
        """Choose among the keys of a record. The result is empty if they do not name each side."""
        if not (chosen := self._by_name(keys, line) or self._numbered(len(keys))):
            return []
        self._count_unnamed(chosen, keys)
        self.context.log_choice(self.path, [repr(keys[index]) for index in chosen])
        return [keys[index] for index in chosen]

    def choose_items(self, count: int) -> list[int]:
        """Choose among the items of a list. The result is empty if its length does not fit."""
        chosen = self._numbered(count)
        if count == 2 and not self._numbered():
            chosen = self._in_usual_order(self._is_backwards([]))
        if chosen:
            self._count_unnamed(chosen, [""] * count)
            self.context.log_choice(self.path, [f"item {index + 1}" for index in chosen])
        return chosen

    def choose_variants(self, languages: tuple[str, ...]) -> list[int] | None:
        """Choose in a TMX unit. Return [] if a side has no variant, and None if it has several."""
        sides = self.context.sides
        found = [language_names.match_language(languages, s.label or s.role) for s in sides]
        if not all(found):
            return []
        if max(map(len, found)) > 1:
            return None
        self.context.log_choice(self.path, [f"the variants in {languages[i]!r}" for (i,) in found])
        return [index for (index,) in found]

    def choose_source_or_target(self, languages: tuple[str, ...]) -> list[int]:
        """Choose in an XLIFF unit, in either direction. Return [] if it has other languages."""

        def fit(side: Side, index: int) -> int:
            """Return 2 for a match, 1 if nothing speaks against the element, and otherwise 0."""
            if side.column in _XLIFF_TAGS:
                return 2 * (side.column == _XLIFF_TAGS[index])
            if is_named(languages[index], side.label):
                return 2
            is_unknown = not (languages[index] and is_language(side.label))
            return is_unknown or language_names.is_same_language(languages[index], side.label)

        def fits(order: list[int]) -> list[int]:
            return sorted(map(fit, self.context.sides, order))

        usual = self._in_usual_order()
        chosen = max(usual, [1 - index for index in usual], key=fits)
        if not all(fits(chosen)):
            return []
        places = [f"<{_XLIFF_TAGS[i]}> ({languages[i] or 'no language'})" for i in chosen]
        self.context.log_choice(self.path, places)
        return chosen

    def versions_for(self, side: Side, test_set: TestSet) -> list[Version]:
        """Return the versions of a test set that fit `side`, or the one that the user named."""
        ids, versions, name = test_set
        kinds = _VERSION_KINDS[side.role]  # A test set also serves for the reverse direction.
        in_language = [v for v in versions if is_named(v.language, side.label)] or [
            v for v in versions if language_names.is_same_language(v.language, side.label)
        ]
        if not in_language and not is_language(side.label):
            in_language, kinds = versions, kinds[:1]
        by_kind = ([v for v in in_language if v.kind == kind] for kind in kinds)
        found: list[Version] = next(filter(None, by_kind), [])
        if name and (side.role != "source" or any(version.name for version in found)):
            found = [version for version in in_language if version.name == name]
        if len({version.language for version in found}) != 1:
            wanted = f"{side.role} text" + (f" in {side.language}" if side.language else "")
            held = ", ".join(f"{version} in {version.language}" for version in versions[:12])
            problem = f"the test set has no single {wanted}. It holds {held or 'no segments'}."
            remedy = "Check the languages, and choose a reference or a system as FILE#NAME."
            raise InputError(problem, remedy, self.path)
        complete = [version for version in found if all(key in version.segments for key in ids)]
        if complete and (others := [version.name for version in found if version not in complete]):
            warning = f"these versions are left out, as they lack segments: {quote_names(others)}."
            self.context.warn(self.path, warning)
        return sorted(complete or found, key=lambda version: version.name)

    def _in_usual_order(self, backwards: bool = False) -> list[int]:
        return [int((side.role != "source") != backwards) for side in self.context.sides]

    def _is_backwards(self, pairs: Sequence[Sequence[str]]) -> bool:
        """Whether two columns that name no language hold the target first.

        Their text decides if it is clear, and otherwise the name of the file.
        """
        options = self.context.options
        languages = self.context.source_lang, self.context.target_lang
        if options.columns or options.old_text_rules:
            return False
        sample = [] if options.no_language_check else pairs[:: 1 + len(pairs) // _LANGUAGE_SAMPLE]
        direction = direction_in_text(sample, *languages)
        return (direction or language_names.direction_in_path(self.path, *languages)) == "reverse"

    def _understood(self, names: Sequence[str]) -> list[str]:
        """Reduce labels such as `English words` to their language, unless the names are clear."""
        context = self.context
        has_names = context.options.columns and not self._numbered()
        if has_names or context.options.old_text_rules or clues.names_every_side(names, context):
            return list(names)
        return [language_names.language_in_label(name) or name for name in names]

    def _has_plain_header(self, rows: list[Row]) -> bool:
        """Whether the first row is like `Sentence 1, Sentence 2`, or has pandas's numbers."""
        names = [name for name in rows[0][1] if name.strip()]
        if self.context.options.old_text_rules or not self.context.expects_sentences:
            return False
        if names == [str(number) for number in range(len(names))]:
            return len(rows) > 1 and not any(f.isdecimal() for _, r in rows[1:] for f in r[-2:])
        return len(set(names)) > 1 and all(map(language_names.is_plain_label, names))

    def _sides_for(self, names: Sequence[str]) -> list[Side]:
        """Return the sides, in each other's roles if columns such as `source` are backwards."""
        context = self.context
        languages = context.source_lang, context.target_lang
        if any(is_named(name, language) for name in names for language in languages):
            return context.sides
        roles = Side("source", None, None), Side("target", None, None)
        found = [clues.candidates(names, side) for side in roles]
        if not all(found):
            return context.sides
        columns = (self._sample.get(names[groups[0][0]], ()) for groups in found)
        if not self._is_backwards(list(zip(*columns, strict=False))):
            return context.sides
        return [side._replace(role=_OTHER_ROLE[side.role]) for side in context.sides]

    def _numbered(self, count: int | None = None) -> list[int]:
        """Return the indices that the user gave as numbers, if all are among `count` columns."""
        columns = [side.column or "" for side in self.context.sides]
        indices = [int(c) - 1 for c in columns] if all(map(str.isdecimal, columns)) else []
        return indices if count is None or all(0 <= i < count for i in indices) else []

    def _by_name(self, names: Sequence[str], line: int) -> list[int]:
        """Return the column that is named for each side, or [] if a side has none or several."""
        context, chosen = self.context, []
        understood = self._understood(names)
        for side, sought in zip(context.sides, self._sides_for(understood), strict=True):
            groups = clues.candidates(understood, sought, single_side=bool(context.only))
            if groups and not side.column and (context.with_target or side.role == "source"):
                best = names[groups[0][0]]
                groups = [[i for i in group if names[i] not in self._non_text] for group in groups]
                if not (groups := list(filter(None, groups))):
                    problem = (
                        f"the column {best!r} is named like {side}, but holds no sentences: it has "
                        f"{self._non_text[best]}. The columns are {quote_names(names)}."
                    )
                    raise self.error(problem, line)
            if not groups or len(groups[0]) > 1 or groups[0][0] in chosen:
                return []
            chosen.append(groups[0][0])
        if not context.options.columns:
            self._refuse_provenance(names, chosen, line)
        return chosen

    def _refuse_provenance(self, names: Sequence[str], chosen: list[int], line: int) -> None:
        """Refuse a column such as `source` if another column may hold the text instead."""
        by_role = self._not_named_for_language(chosen, names)
        others = [s for i, s in enumerate(names) if i not in chosen and s not in self._non_text]
        if len(by_role) == len(chosen):  # Then only a name such as `text` or `English` is a rival.
            others = list(filter(clues.suggests_text, others))
        for name in by_role:
            if others and language_names.normalize(name) in clues.PROVENANCE_NAMES:
                problem = (
                    f"the column {name!r} may hold the text or tell where it is from; there is "
                    f"also text in {quote_names(others)}."
                )
                raise self.error(problem, line)

    def _by_position(self, first: Row, names: list[str], body: list[list[str]]) -> list[int]:
        """Take the only two columns of a table."""
        context, (line, fields) = self.context, first
        if context.options.columns:
            problem = f"the columns {context.side_names} are not among {quote_names(fields)}."
            raise self.error(problem, line)
        if len(fields) < 2:
            problem = f"expected a source and a target, found one field: {quote_names(fields)}."
            remedy = "Separate them by a tab; for commas or semicolons, add --corpus-format csv."
            raise InputError(problem, remedy, self.path, line)
        filled = {i for row in (fields, *body) for i, cell in enumerate(row) if cell.strip()}
        width = filled_width(fields)
        pair = [0, 1] if width <= 2 else sorted(filled)
        if len(pair) != 2:
            raise self.error(f"there are {width} columns, and no header names the languages.", line)
        understood = self._understood(names)
        usual = list(zip(self._in_usual_order(), context.sides, strict=True))
        if any(clues.candidates([understood[pair[1 - i]]], side) for i, side in usual):
            backwards = True  # The header names one side, and has it in the other side's place.
        elif any(is_named(understood[pair[i]], side.language) for i, side in usual):
            backwards = False
        else:
            backwards = self._is_backwards([[r[i] for i in pair] for r in body if len(r) > pair[1]])
        chosen = [pair[index] for index in self._in_usual_order(backwards)]
        for name in (names[index] for index in chosen if names[index] in self._non_text):
            if not context.options.old_text_rules:
                raise self.error(f"{name} holds no sentences: it has {self._non_text[name]}.", line)
        return chosen

    def _count_unnamed(self, chosen: list[int], names: Sequence[str]) -> None:
        log = self.context.log
        log.unnamed_sides = max(log.unnamed_sides, len(self._not_named_for_language(chosen, names)))

    def _not_named_for_language(self, chosen: list[int], names: Sequence[str]) -> list[str]:
        sides, understood = zip(chosen, self.context.sides, strict=True), self._understood(names)
        return [names[i] for i, side in sides if not is_named(understood[i], side.language)]

    def _unclear_header(self, header: Row) -> InputError:
        problem = (
            f"this looks like a header ({quote_names(header[1])}), but does not name "
            f"{self.context.side_names}, once each."
        )
        if_pair = "" if self.context.only else " Add --header False if the row is a pair."
        return InputError(problem, self.context.how_to_choose + if_pair, self.path, header[0])


def filled_width(fields: list[str]) -> int:
    """Count the fields of a row, without the empty cells that spreadsheets add on the right."""
    return max(number for number, field in enumerate(fields, 1) if field.strip())
