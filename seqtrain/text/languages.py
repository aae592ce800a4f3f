"""The languages of a multilingual model: how their tokens are spelled, and where they stand."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any, Literal

from seqtrain.config.conditions import flag_of
from seqtrain.config.multilingual import MBART_TASK, Direction, MultilingualOptions
from seqtrain.errors import InputError
from seqtrain.io.text import read_lines
from seqtrain.text.language_names import match_language

Slot = Literal["src", "tgt", "bos", "eos"]
"""The token of the source language, that of the target language, <s> or the end marker."""

SPELLINGS = {"multilingual": "__{}__", "mbart": "[{}]"}
"""By --lang-tok-style."""
MARIAN_SPELLING = ">>{}<<"
BARE_SPELLING = "{}"
"""That of NLLB and mBART in transformers."""


@dataclass(frozen=True)
class TokenPlacement:
    """What surrounds a source, and what the decoder reads before a target.

                          before_source   after_source   decoder_start   after_target
    M2M100, NLLB          src             eos            eos tgt
    mBART                                 eos src        tgt             tgt
    multi-target Marian   tgt             eos
    """

    before_source: tuple[Slot, ...] = ()
    after_source: tuple[Slot, ...] = ("eos",)
    decoder_start: tuple[Slot, ...] = ()
    """Its first input, then the outputs that it is forced to give. Empty: no language's token."""
    after_target: tuple[Literal["tgt"], ...] = ()
    """Learned after the end marker, by a decoder that starts with it too. No search gets there."""

    @classmethod
    def from_flags(
        cls, encoder: Literal["src", "tgt"] | None, *, decoder: bool, replacing: bool
    ) -> "TokenPlacement":
        """--encoder-langtok, --decoder-langtok and --lang-tok-replacing-bos-eos."""
        if replacing:
            return cls((), (encoder or "eos",), ("tgt",) if decoder else ())
        return cls((encoder,) if encoder else (), ("eos",), ("eos", "tgt") if decoder else ())

    def to_flags(self) -> dict[str, Any] | None:
        """The options that give this placement, by name. None if none do."""
        around = (*self.before_source, *self.after_source)
        source = [slot for slot in around if slot != "eos" and slot != "bos"]
        encoder, decoder = source[0] if source else None, bool(self.decoder_start)
        for replacing in (False, True):
            if self == self.from_flags(encoder, decoder=decoder, replacing=replacing):
                return {
                    "encoder_langtok": encoder,
                    "decoder_langtok": decoder,
                    "lang_tok_replacing_bos_eos": replacing,
                }
        return None

    def __contains__(self, slot: Slot) -> bool:
        return slot in (*self.before_source, *self.after_source, *self.decoder_start)


M2M100_PLACEMENT = TokenPlacement(("src",), ("eos",), ("eos", "tgt"))
"""Also that of NLLB and mBART-50."""
MBART_PLACEMENT = TokenPlacement((), ("eos", "src"), ("tgt",), ("tgt",))
MBART_PLACEMENT_WITH_BOS = TokenPlacement(("bos",), ("eos", "src"), ("tgt", "bos"), ("tgt",))
"""Under --prepend-bos."""
OLD_NLLB_PLACEMENT = TokenPlacement((), ("eos", "src"), ("eos", "tgt"))
"""What transformers gives NLLB under `legacy_behaviour`."""


@dataclass(frozen=True)
class Languages:
    names: tuple[str, ...]
    """Those that have a token."""
    spelling: str
    """Of a token, with {} for the language."""
    placement: TokenPlacement
    directions: tuple[Direction, ...] = ()
    """Those that were trained. Empty stands for all between `names`."""

    @classmethod
    def from_options(cls, options: MultilingualOptions) -> "Languages":
        in_pairs = sorted(set(chain.from_iterable(options.directions)))
        names = options.langs or in_pairs
        if options.lang_dict:
            names = [name for line in read_lines(options.lang_dict) if (name := line.strip())]
        if missing := [name for name in in_pairs if name not in names]:
            raise InputError(
                f"--lang-pairs has {', '.join(missing)}, which the list of languages lacks.",
                "Add it at the end of --langs or --lang-dict.",
                options.lang_dict,
            )
        names, directions = list(dict.fromkeys(names)), tuple(options.directions)
        if options.task == MBART_TASK:
            placement = MBART_PLACEMENT_WITH_BOS if options.prepend_bos else MBART_PLACEMENT
            return cls(tuple(names), SPELLINGS["mbart"], placement, directions)
        encoder, decoder = options.encoder_langtok, options.decoder_langtok
        if not (encoder or decoder or options.as_fairseq):
            encoder = "tgt"
        return cls(
            tuple(names),
            SPELLINGS[options.lang_tok_style],
            TokenPlacement.from_flags(
                encoder, decoder=decoder, replacing=options.lang_tok_replacing_bos_eos
            ),
            directions,
        )

    def token(self, language: str) -> str:
        return self.spelling.format(self.own_name(language))

    def own_name(self, language: str) -> str:
        """A published model may call `de` by a code of its own, such as deu_Latn or de_DE."""
        if language in self.names or self.spelling in SPELLINGS.values():
            return language
        matches = [self.names[index] for index in match_language(self.names, language)]
        if len(matches) > 1:
            problem = f"this model has several forms of the language {language!r}."
            raise InputError(problem, f"Name one of them: {', '.join(matches)}.")
        return matches[0] if matches else language

    def _own_direction(self, direction: Direction) -> Direction:
        return self.own_name(direction[0]), self.own_name(direction[1])

    @property
    def symbols(self) -> list[str]:
        """What a dictionary must hold. fairseq's mBART style has a mask symbol too."""
        mask = ["<mask>"] if self.spelling == SPELLINGS["mbart"] else []
        return [*map(self.token, self.names), *mask]

    def extended(self, names: Iterable[str], directions: Iterable[Direction]) -> "Languages":
        """After more training."""
        names = list(map(self.own_name, names))
        directions = list(map(self._own_direction, directions))
        for name in names:
            # A bare token such as `ar` would be a piece of ordinary words as well.
            if self.spelling == BARE_SPELLING and "_" not in name and name not in self.names:
                raise InputError(
                    f"this model has no language {name!r}.",
                    f"Name one of {', '.join(self.names)}; or a new one, in the same form.",
                )
        if self.spelling == MARIAN_SPELLING:  # only targets have tokens
            names = [target for _, target in directions]
        trained = tuple(dict.fromkeys([*self.directions, *directions])) if self.directions else ()
        return replace(self, names=tuple(dict.fromkeys([*self.names, *names])), directions=trained)

    def narrowed(self, directions: Iterable[Direction]) -> "Languages":
        """With only the languages of these directions."""
        own = tuple(map(self._own_direction, directions))
        used = set(chain.from_iterable(own))
        return replace(self, names=tuple(n for n in self.names if n in used), directions=own)

    def was_trained(self, direction: Direction) -> bool:
        return not self.directions or self._own_direction(direction) in self.directions

    def direction(self, source: str | None, target: str | None) -> Direction:
        """Checks a user's choice. A side may be left out where the model has only one language."""
        return self._language(source, 0), self._language(target, 1)

    def require_known(self, source: str | None, target: str | None) -> None:
        for side, asked in enumerate((source, target)):
            if asked is not None:
                self._language(asked, side)

    def _language(self, asked: str | None, side: int) -> str:
        trained = list(dict.fromkeys(direction[side] for direction in self.directions))
        known = list(dict.fromkeys([*trained, *self.names]))
        if asked is None and len(trained) == 1:
            return trained[0]
        if asked is not None and (asked in known or self.own_name(asked) in known):
            return asked
        role, flag = (("source", "-s"), ("target", "-t"))[side]
        problem = f"this model has several {role} languages, and none is chosen."
        if asked is not None:
            problem = f"this model has no {role} language {asked!r}."
        choices = ", ".join(trained or known)
        raise InputError(problem, f"Set {flag} ({role}_lang in Python) to one of: {choices}.")

    def require_agreement(self, flags: MultilingualOptions) -> None:
        """A trained model's tokens are settled, so flags may only repeat them."""
        own = self.placement.to_flags() or {}
        own["lang_tok_style"] = next((k for k, v in SPELLINGS.items() if v == self.spelling), None)
        own["prepend_bos"] = "bos" in self.placement
        for name, value in own.items():
            if name in flags.given and getattr(flags, name) != value:
                flag = flag_of(name)
                trained = f"with {flag} {value}" if isinstance(value, str) else f"without {flag}"
                raise InputError(
                    f"this model was trained {f'with {flag}' if value is True else trained}.",
                    "Leave the flag out: the checkpoint tells where its language tokens go.",
                )

    def to_state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Languages":
        placement = {place: tuple(slots) for place, slots in state["placement"].items()}
        directions = tuple((source, target) for source, target in state["directions"])
        return cls(
            tuple(state["names"]), state["spelling"], TokenPlacement(**placement), directions
        )
