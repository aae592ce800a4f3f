"""Finds the file of each language: by a prefix, in a folder, or named as LANGUAGE=FILE."""

import os
import posixpath
import re
from collections.abc import Sequence

from seqtrain.corpus.names import (
    SUFFIXES,
    TEXT_TABLES,
    exists,
    extended,
    file_name,
    split_query,
    suffix_of,
)
from seqtrain.corpus.rows import ReadContext, quote_names
from seqtrain.errors import InputError
from seqtrain.io import files
from seqtrain.io.text import COMPRESSION_SUFFIXES
from seqtrain.text.language_names import is_language, match_language

_NEVER_PLAIN = {".zip", *(s for s, kind in SUFFIXES.items() if kind not in TEXT_TABLES)}
# WMT and IWSLT name the two files of a test set in these ways.
_SGML_ENDINGS = ("-{kind}.{language}.sgm", ".{language}.sgm", ".{language}.xml")
_LABELLED = re.compile(r"([\w-]+)=(.*)", re.DOTALL)


def how_to_name_two(context: ReadContext) -> str:
    source, target = context.source_lang or "SRC", context.target_lang or "TGT"
    return f"Name two files of any names by their languages: {source}=FILE {target}=FILE"


def side_name(prefix: str, language: str | None) -> str:
    return extended(prefix, f".{language}" if language else "")


def side_file(prefix: str, language: str | None) -> str | None:
    if not language and suffix_of(prefix) in _NEVER_PLAIN:
        return None
    name = side_name(prefix, language)
    return next(filter(exists, (extended(name, s) for s in ("", *COMPRESSION_SUFFIXES))), None)


def sgml_file(prefix: str, language: str | None, side: int) -> str | None:
    kinds = ("ref", "src") if side else ("src", "ref")
    endings = (s.format(kind=kind, language=language) for s in _SGML_ENDINGS for kind in kinds)
    return next(filter(exists, (extended(prefix, s) for s in dict.fromkeys(endings))), None)


def file_in_query(prefix: str, language: str | None) -> str | None:
    """Return get.php?file=train.en, for a server that takes the file's name from the query."""
    name = f"{prefix}.{language}"
    return name if "#" not in prefix and split_query(prefix)[1] and exists(name) else None


def flores_file(folder: str, language: str | None) -> str | None:
    """Return FLORES's dev/eng_Latn.dev. This needs no listing, which a web server may not give."""
    path, query = split_query(folder)
    name = files.join(path, f"{language}.{posixpath.basename(path.rstrip('/'))}") + query
    return name if exists(name) else None


def file_in_folder(folder: str, language: str | None) -> str | None:
    """Return the file that is named for a language, as eng_Latn.dev and en.txt are for `en`."""
    names = files.list_names(folder)
    stems = tuple(file_name(name).partition(".")[0] for name in names)
    found = [names[index] for index in match_language(stems, language)]
    if len(found) > 1:
        problem = f"several files here are named for {language}: {quote_names(found)}."
        remedy = f"Name the file of each language, as in {language}={files.join(folder, found[0])}"
        raise InputError(problem, remedy, folder)
    return files.join(folder, found[0]) if found else None


def label_of(word: str, context: ReadContext) -> str | None:
    """Return the language of LANGUAGE=FILE, unless the whole word names a file or a prefix."""
    if not (match := _LABELLED.fullmatch(word)):
        return None
    directions = getattr(context.options, "directions", None) or []
    languages = {context.source_lang, context.target_lang}.union(*directions)
    if not (match[1] in languages or is_language(match[1])):
        return None
    is_name = exists(word.partition("#")[0]) or side_file(word, context.source_lang)
    return None if is_name else match[1]


def split_at_labels(word: str, context: ReadContext) -> list[str]:
    """Split `en=A,de=B` in two. Any other comma is part of a name."""
    words: list[str] = []
    for piece in word.split(","):
        if words and not label_of(piece, context):
            words[-1] += f",{piece}"
        else:
            words.append(piece)
    return words


def join_labelled(words: Sequence[str], context: ReadContext) -> list[str]:
    """Join the words `en=A` and `de=B` into one name. A language that repeats starts the next."""
    names: list[str] = []
    labels: list[str] = []
    for word in words:
        label = label_of(word, context)
        if label and labels and label not in labels:
            names[-1] += f",{word}"
            labels.append(label)
        else:
            names.append(word)
            labels = [label] if label else []
    return names


def labelled_files(name: str, languages: Sequence[str | None], context: ReadContext) -> list[str]:
    """Return the file that `en=A,de=B` gives for each of `languages`."""
    labels, _, paths = zip(*(s.partition("=") for s in split_at_labels(name, context)), strict=True)
    chosen = []
    for language in languages:
        found = match_language(labels, language)
        if len(found) != 1 or not paths[found[0]]:
            problem = f"this does not name one file for {language}."
            raise InputError(problem, how_to_name_two(context), name)
        chosen.append(os.path.expanduser(paths[found[0]]))
    return chosen
