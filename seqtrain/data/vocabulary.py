"""All that a model needs to know about its two languages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from seqtrain.data.codec import Codec
from seqtrain.data.dictionary import Dictionary


@dataclass(frozen=True)
class Vocabulary:
    source_lang: str
    target_lang: str
    source: Dictionary
    target: Dictionary
    source_codec: Codec = field(default_factory=Codec)
    target_codec: Codec = field(default_factory=Codec)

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
