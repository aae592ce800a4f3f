"""All that a model needs to know about its two languages."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from seqtrain.config.codec import CodecOptions
from seqtrain.data.codec import Codec
from seqtrain.data.dictionary import Dictionary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vocabulary:
    source_lang: str
    target_lang: str
    source: Dictionary
    target: Dictionary
    source_codec: Codec = field(default_factory=Codec)
    target_codec: Codec = field(default_factory=Codec)

    def has_dictionaries_of(self, other: "Vocabulary | None") -> bool:
        return other is not None and (self.source, self.target) == (other.source, other.target)

    def with_codec_flags(self, options: CodecOptions) -> "Vocabulary":
        source = Codec.from_options(options, self.source_lang, self.source_codec)
        target = Codec.from_options(options, self.target_lang, self.target_codec)
        if self.source_codec.joins_subwords and not source.has_subwords_of(self.source_codec):
            logger.warning(
                "the flags name other subwords than the model's own, which spoils its "
                "translations. Leave them out."
            )
        return replace(self, source_codec=source, target_codec=target)

    def to_state(self) -> dict[str, Any]:
        return {
            "source_lang": self.source_lang,
            "target_lang": self.target_lang,
            "source": self.source.to_text(),
            "target": self.target.to_text(),
            "source_codec": self.source_codec.to_state(),
            "target_codec": self.target_codec.to_state(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Vocabulary":
        return cls(
            state["source_lang"],
            state["target_lang"],
            Dictionary.from_text(state["source"]),
            Dictionary.from_text(state["target"]),
            Codec.from_state(state["source_codec"]),
            Codec.from_state(state["target_codec"]),
        )
