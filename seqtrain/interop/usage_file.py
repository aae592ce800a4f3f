"""An export's usage.json, which tells its caller to split lines, and how long outputs can be."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from seqtrain.config.model import ModelOptions
from seqtrain.config.search import LENGTH_LIMIT, search_from_json
from seqtrain.data.text_profile import TextProfile
from seqtrain.interop.exporting import write_json

logger = logging.getLogger(__name__)

USAGE_FILE = "usage.json"
CALLER_MUST_SPLIT = (
    "the caller must split text into sentences, because this model drops some of a line that has "
    "several"
)

_PROFILE_KEY = "training_text"


def longest_output(options: ModelOptions, profile: TextProfile) -> int:
    """Return the most tokens in an output. The other runtimes have one limit for all sources."""
    search = search_from_json(options.search_defaults, "--search-defaults")
    if not search.given & LENGTH_LIMIT:
        search.max_len_b = max(
            search.max_len_b, 2 * (profile.longest_target or options.max_target_positions)
        )
    return search.longest_translation(options.max_source_positions, options.max_target_positions)


def write_usage(options: ModelOptions, profile: TextProfile, folder: Path) -> None:
    splits = profile.needs_splitting()
    content = {
        "version": 1,
        "split_sentences": splits,
        **({"note": f"{CALLER_MUST_SPLIT.capitalize()}."} if splits else {}),
        "max_decoding_length": longest_output(options, profile),
        _PROFILE_KEY: asdict(profile),
    }
    write_json(folder / USAGE_FILE, content)
    if splits:
        logger.info(f"{CALLER_MUST_SPLIT}, as {USAGE_FILE} says")


def profile_in(usage: Mapping[str, Any]) -> TextProfile:
    """Raise TypeError if the file has been edited into something else."""
    profile = TextProfile.from_state(usage.get(_PROFILE_KEY, {}))
    facts = asdict(profile)
    if not all(isinstance(kind, str) for kind in facts.pop("kept") or ()):
        raise TypeError(f"kept in {USAGE_FILE} is not a list of names")
    for name, fact in facts.items():
        if not isinstance(fact, int | float | None):
            raise TypeError(f"{name} in {USAGE_FILE} is not a number")
    return profile
