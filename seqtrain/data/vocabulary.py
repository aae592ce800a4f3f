"""All that a model needs to know about its two languages."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from seqtrain.config.data import TokenizerOptions
from seqtrain.data.dictionary import Dictionary
from seqtrain.data.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vocabulary:
    source_lang: str
    target_lang: str
    source: Dictionary
    target: Dictionary
    source_tokenizer: Tokenizer = field(default_factory=Tokenizer)
    target_tokenizer: Tokenizer = field(default_factory=Tokenizer)

    def has_dictionaries_of(self, other: "Vocabulary | None") -> bool:
        return other is not None and (self.source, self.target) == (other.source, other.target)

    def with_tokenizer_flags(self, options: TokenizerOptions) -> "Vocabulary":
        source = Tokenizer.from_options(options, self.source_lang, self.source_tokenizer)
        target = Tokenizer.from_options(options, self.target_lang, self.target_tokenizer)
        if self.source_tokenizer.joins_subwords and not source.has_subwords_of(
            self.source_tokenizer
        ):
            logger.warning(
                "the flags name other subwords than the model's own, which spoils its "
                "translations. Leave them out."
            )
        return replace(self, source_tokenizer=source, target_tokenizer=target)

    def to_state(self) -> dict[str, Any]:
        return {
            "source_lang": self.source_lang,
            "target_lang": self.target_lang,
            "source": self.source.to_text(),
            "target": self.target.to_text(),
            "source_codec": self.source_tokenizer.to_state(),
            "target_codec": self.target_tokenizer.to_state(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Vocabulary":
        return cls(
            state["source_lang"],
            state["target_lang"],
            Dictionary.from_text(state["source"]),
            Dictionary.from_text(state["target"]),
            Tokenizer.from_state(state["source_codec"]),
            Tokenizer.from_state(state["target_codec"]),
        )
