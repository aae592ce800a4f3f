"""The language tokens and tags of an exported model. Other runtimes leave it to their caller to
place them, so each export says where they go.
"""

import logging
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from seqtrain.config.multilingual import MBART_TASK, MULTILINGUAL_TASK, LanguageTokenOptions
from seqtrain.config.options import flag_of, names_in
from seqtrain.errors import InputError
from seqtrain.interop.common import write_json
from seqtrain.text.languages import SPELLINGS, Slot, TokenPlacement
from seqtrain.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

LANGUAGES_FILE = "languages.json"


def write_languages(
    vocabulary: Vocabulary, placement: TokenPlacement, spelling: str, folder: Path
) -> None:
    """`placement` has just the tokens that the runtime does not add by itself."""
    languages = vocabulary.languages
    if languages is None and not vocabulary.tags:
        return
    words = {
        "src": spelling.format("{source}"),
        "tgt": spelling.format("{target}"),
        "bos": vocabulary.source.symbols[vocabulary.source.bos],
        "eos": vocabulary.source.symbols[vocabulary.source.eos],
    }

    def spelled(slots: Sequence[Slot]) -> list[str]:
        return [words[slot] for slot in slots]

    places = {
        "source_prefix": spelled(placement.before_source),
        "source_suffix": spelled(placement.after_source),
        "target_prefix": spelled(placement.decoder_start),
    }
    content = {
        "version": 1,
        "languages": languages.names if languages else [],
        "directions": languages.directions if languages else [],
        **places,
        "tags": vocabulary.tags,
        "suppress": [vocabulary.target.symbols[index] for index in vocabulary.source_markers],
    }
    write_json(folder / LANGUAGES_FILE, content)
    if needed := [f"the {name} {' '.join(tokens)}" for name, tokens in places.items() if tokens]:
        logger.warning(f"give each sentence {' and '.join(needed)}, as {LANGUAGES_FILE} says")


def fairseq_task(vocabulary: Vocabulary | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """fairseq's arguments for the task. A checkpoint that came from it has only its settings."""
    if vocabulary is None:
        if settings.get("task") not in (MULTILINGUAL_TASK, MBART_TASK):
            return {"task": "translation"}
        kept = {"task", "lang_pairs", "langtoks", "prepend_bos", *names_in(LanguageTokenOptions)}
        return {name: settings[name] for name in kept & settings.keys()}
    _warn_of_added_symbols(vocabulary)
    if (languages := vocabulary.languages) is None:
        return {"task": "translation"}
    styles = {spelling: style for style, spelling in SPELLINGS.items()}
    placement, style, names = languages.placement, styles.get(languages.spelling), languages.names
    arguments: dict[str, Any]
    if placement.after_target and style == "mbart":
        arguments = {
            "task": MBART_TASK,
            "langs": ",".join(names),
            "prepend_bos": "bos" in placement,
        }
    elif style and (places := placement.to_flags()):
        directions = languages.directions or [(vocabulary.source_lang, vocabulary.target_lang)]
        arguments = {
            "task": MULTILINGUAL_TASK,
            "lang_pairs": ",".join(map("-".join, directions)),
            "langs": ",".join(names),
            "lang_tok_style": style,
            **places,
        }
    else:
        raise InputError("fairseq cannot express this model's language tokens.")
    flags = (flag_of(k) if v is True else f"{flag_of(k)} {v}" for k, v in arguments.items() if v)
    logger.warning(f"give fairseq's commands {' '.join(flags)}")
    return arguments


def _warn_of_added_symbols(vocabulary: Vocabulary) -> None:
    """Training put them at the end of the data's dictionary. fairseq adds only its own there."""
    its_own = vocabulary.languages.symbols if vocabulary.languages else []
    is_added = {*its_own, *vocabulary.tags}.__contains__
    added = list(takewhile(is_added, reversed(vocabulary.source.symbols)))[::-1]
    if added != [symbol for symbol in its_own if symbol in added]:
        both = vocabulary.source == vocabulary.target
        logger.warning(
            f"fairseq needs these lines at the end of {'each' if both else 'the source'} "
            "dictionary:\n" + "\n".join(f"{symbol} 0" for symbol in added)
        )
