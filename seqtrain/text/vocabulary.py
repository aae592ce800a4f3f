"""A model's two sides: dictionaries, tokenizers, and the tokens that surround a text."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from seqtrain.config.data import TokenizerOptions
from seqtrain.config.options import names_in
from seqtrain.errors import InputError
from seqtrain.io.text import has_loose_accents
from seqtrain.text.byte_bpe import ByteBpe
from seqtrain.text.dictionary import FAIRSEQ_IDS, Dictionary, SpecialIds
from seqtrain.text.languages import Languages, Slot, TokenPlacement
from seqtrain.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# A dictionary may hold a few symbols that its tokenizer never gives, such as placeholders.
_MOST_FOREIGN = 0.1


@dataclass(frozen=True)
class Vocabulary:
    """That of a multilingual model is set to one direction at a time, by `in_direction`."""

    source_lang: str
    target_lang: str
    source: Dictionary
    target: Dictionary
    source_tokenizer: Tokenizer = field(default_factory=Tokenizer)
    target_tokenizer: Tokenizer = field(default_factory=Tokenizer)
    decoder_start: tuple[int, ...] = ()
    """Target ids that the decoder reads before a sentence. By default, the end marker."""
    languages: Languages | None = None
    """Of a multilingual model. Set them with `with_languages`."""
    tags: tuple[str, ...] = ()
    """Source symbols that mark a corpus. Set them with `with_tags`."""
    source_bos: bool = False
    """Whether each source starts with <s>, as BART's do."""

    def with_markers_of(self, model: "Vocabulary") -> "Vocabulary":
        """A data directory has fairseq's special ids and no first tokens. A model keeps its own."""
        source = self.source.with_special_ids_of(model.source)
        target = source if self.source == self.target else self.target
        target = target.with_special_ids_of(model.target)
        start = [] if model.placement.decoder_start else model.decoder_start
        symbols = [model.target.symbols[index] for index in start]
        target = target.extended(symbols)
        return replace(
            self,
            source=target if self.source == self.target else source,
            target=target,
            decoder_start=tuple(target.indices(symbols)),
            source_bos=model.source_bos,
        )

    def with_languages(self, languages: Languages) -> "Vocabulary":
        """Tokens that the dictionaries lack go to their ends, as in fairseq."""
        extended = replace(
            self,
            source=self.source.extended(languages.symbols),
            target=self.target.extended(languages.symbols),
            decoder_start=() if self.placement.decoder_start else self.decoder_start,
            languages=languages,
        )
        return extended.in_direction(self.source_lang, self.target_lang)

    def with_tags(self, tags: Iterable[str]) -> "Vocabulary":
        tags = tuple(dict.fromkeys([*self.tags, *tags]))
        source = self.source.extended(tags)
        target = source if self.source == self.target else self.target
        return replace(self, source=source, target=target, tags=tags)

    def in_direction(self, source_lang: str, target_lang: str) -> "Vocabulary":
        directed = replace(self, source_lang=source_lang, target_lang=target_lang)
        if self.languages is None:
            return directed
        start = directed._ids(self.placement.decoder_start, self.target)
        return replace(
            directed,
            source_tokenizer=self.source_tokenizer.for_language(source_lang),
            target_tokenizer=self.target_tokenizer.for_language(target_lang),
            decoder_start=start or self.decoder_start,
        )

    def source_prefix(self, tag: str | None = None) -> tuple[int, ...]:
        """Source ids that come before a sentence."""
        if tag is not None and tag not in self.tags:
            known = f"Its tags are: {' '.join(self.tags)}" if self.tags else "It has no tags."
            raise InputError(f"this model has no tag {tag!r}.", known)
        of_tag = () if tag is None else (self.source.index(tag),)
        bos = (self.source.bos,) if self.source_bos and "bos" not in self.placement else ()
        return bos + self._ids(self.placement.before_source, self.source) + of_tag

    @property
    def source_suffix(self) -> tuple[int, ...]:
        """Source ids that come after a sentence: by default, the end marker."""
        return self._ids(self.placement.after_source, self.source)

    @property
    def placement(self) -> TokenPlacement:
        return TokenPlacement() if self.languages is None else self.languages.placement

    def _ids(self, slots: Sequence[Slot], dictionary: Dictionary) -> tuple[int, ...]:
        if self.languages is None:
            return (dictionary.eos,) * len(slots)
        of_source, of_target = map(self.languages.token, (self.source_lang, self.target_lang))
        ids = {"src": dictionary.index(of_source), "tgt": dictionary.index(of_target)}
        ids |= {"bos": dictionary.bos, "eos": dictionary.eos}
        return tuple(ids[slot] for slot in slots)

    @property
    def start_id(self) -> int:
        """The decoder's first input."""
        return self.decoder_start[0] if self.decoder_start else self.target.eos

    @property
    def forced_ids(self) -> tuple[int, ...]:
        """The decoder's first outputs, such as a language token. They are no part of the text."""
        return self.decoder_start[1:]

    @property
    def source_markers(self) -> list[int]:
        """The target ids of language tokens and tags that only sources hold."""
        target = self.target
        # A tag may also be a word of the text, or one of the tokenizer's subwords.
        markers = {tag for tag in self.tags if not target.counts[target.index(tag)]}
        if markers and self.target_tokenizer.subwords is not None:
            markers &= self.target_tokenizer.foreign(target.words)
        if self.languages is not None and not self.placement.decoder_start:
            markers.update(self.languages.symbols)
        return sorted(target.index(marker) for marker in markers if marker in target)

    @property
    def added_to_target(self) -> int:
        """How many more tokens than a sentence and its end marker the decoder learns to give."""
        return len(self.forced_ids) + len(self.placement.after_target)

    @property
    def follows_fairseq(self) -> bool:
        """Whether the special ids and the decoder's first tokens are fairseq's."""
        same_ids = self.source.special_ids == self.target.special_ids == FAIRSEQ_IDS
        return (
            same_ids
            and self.start_id == self.target.eos
            and not (self.forced_ids or self.source_bos)
        )

    @cached_property
    def composes_source(self) -> bool:
        """Whether loose accents in a source are composed first, as the model knows no others."""
        if self.source_tokenizer.covers_all_text:
            return False  # it follows its own --spm-normalization
        if isinstance(self.source_tokenizer.subwords, ByteBpe):
            return False
        return not any(map(has_loose_accents, self.source.symbols))

    def has_dictionaries_of(self, other: "Vocabulary | None") -> bool:
        return other is not None and (self.source, self.target) == (other.source, other.target)

    def extends(self, other: "Vocabulary") -> bool:
        """Whether it has the other's dictionaries, but for symbols at their ends."""
        return self.source.extends(other.source) and self.target.extends(other.target)

    def language_with_other_tokens(self) -> str | None:
        """A language whose dictionary holds other tokens than its tokenizer gives, if any."""
        added = {*self.tags, *(self.languages.symbols if self.languages else ())}
        of_source = self.source_tokenizer.foreign(self.source.words) - added
        of_target = self.target_tokenizer.foreign(self.target.words) - added
        if self.source == self.target:  # it holds the tokens of both
            of_source = of_target = of_source & of_target
        if len(of_source) > _MOST_FOREIGN * len(self.source.words):
            return self.source_lang
        return self.target_lang if len(of_target) > _MOST_FOREIGN * len(self.target.words) else None

    def with_tokenizer_flags(self, options: TokenizerOptions) -> "Vocabulary":
        source = Tokenizer.from_options(options, self.source_lang, self.source_tokenizer)
        target = Tokenizer.from_options(
            options.for_target(), self.target_lang, self.target_tokenizer
        )
        flagged = replace(self, source_tokenizer=source, target_tokenizer=target)
        changes = (self.source_tokenizer, source), (self.target_tokenizer, target)
        replaced = [own.subwords for own, new in changes if own.subwords != new.subwords]
        if any(replaced):
            logger.warning(
                "the flags name other subwords than the model's own, which spoils its "
                "translations. Leave them out."
            )
        elif replaced and (language := flagged.language_with_other_tokens()):
            logger.warning(f"the {language} dictionary does not hold the subwords of the flags")
        return flagged

    def save_tokenizers(self, folder: Path) -> dict[str, Any]:
        """Write their files. Returns the options that select them, by name."""
        source, target = self.source_tokenizer, self.target_tokenizer
        if source.subwords == target.subwords:
            return source.save(folder)
        of_target = {f"target_{name}": v for name, v in target.save(folder, "target.").items()}
        names = of_target.keys() & names_in(TokenizerOptions)
        return source.save(folder, "source.") | {name: of_target[name] for name in names}

    def to_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "source_lang": self.source_lang,
            "target_lang": self.target_lang,
            "source": self.source.to_text(),
            "target": self.target.to_text(),
            "source_codec": self.source_tokenizer.to_state(),
            "target_codec": self.target_tokenizer.to_state(),
        }
        if not self.follows_fairseq:
            state["source_special_ids"] = list(self.source.special_ids)
            state["target_special_ids"] = list(self.target.special_ids)
            state["decoder_start"] = list(self.decoder_start)
        if self.languages is not None:
            state["languages"] = self.languages.to_state()
        if self.source_bos:
            state["source_bos"] = True
        if self.tags:
            state["tags"] = list(self.tags)
        return state

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Vocabulary":
        source_ids = SpecialIds(*state.get("source_special_ids", FAIRSEQ_IDS))
        target_ids = SpecialIds(*state.get("target_special_ids", FAIRSEQ_IDS))
        return cls(
            state["source_lang"],
            state["target_lang"],
            Dictionary.from_text(state["source"], source_ids),
            Dictionary.from_text(state["target"], target_ids),
            Tokenizer.from_state(state["source_codec"]),
            Tokenizer.from_state(state["target_codec"]),
            tuple(state.get("decoder_start", ())),
            Languages.from_state(state["languages"]) if "languages" in state else None,
            tuple(state.get("tags", ())),
            state.get("source_bos", False),
        )
