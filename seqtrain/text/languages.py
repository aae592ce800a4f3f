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

Marker = Literal["src", "tgt", "bos", "eos"]
"""The source language's token, the target language's token, <s> or the end marker."""

SPELLINGS = {"multilingual": "__{}__", "mbart": "[{}]"}
"""The format of a language token, by --lang-tok-style."""
MARIAN_SPELLING = ">>{}<<"
BARE_SPELLING = "{}"
"""The spelling of NLLB and mBART in transformers."""


@dataclass(frozen=True)
class TokenPlacement:
    """The tokens around a source, and those that the decoder reads before a target.

                          before_source   after_source   decoder_start   after_target
    M2M100, NLLB          src             eos            eos tgt
    mBART                                 eos src        tgt             tgt
    multi-target Marian   tgt             eos
    """

    before_source: tuple[Marker, ...] = ()
    after_source: tuple[Marker, ...] = ("eos",)
    decoder_start: tuple[Marker, ...] = ()
    """The decoder's first input, then its forced outputs. It is empty without language tokens."""
    after_target: tuple[Literal["tgt"], ...] = ()
    """Tokens that are trained after the end marker. The search never reaches them."""

    @classmethod
    def from_flags(
        cls, encoder: Literal["src", "tgt"] | None, *, decoder: bool, replacing: bool
    ) -> "TokenPlacement":
        """Apply --encoder-langtok, --decoder-langtok and --lang-tok-replacing-bos-eos."""
        if replacing:
            return cls((), (encoder or "eos",), ("tgt",) if decoder else ())
        return cls((encoder,) if encoder else (), ("eos",), ("eos", "tgt") if decoder else ())

    def to_flags(self) -> dict[str, Any] | None:
        """Return the options that give this placement, by name, or None if none do."""
        around = (*self.before_source, *self.after_source)
        source = [marker for marker in around if marker != "eos" and marker != "bos"]
        encoder, decoder = source[0] if source else None, bool(self.decoder_start)
        for replacing in (False, True):
            if self == self.from_flags(encoder, decoder=decoder, replacing=replacing):
                return {
                    "encoder_langtok": encoder,
                    "decoder_langtok": decoder,
                    "lang_tok_replacing_bos_eos": replacing,
                }
        return None

    def __contains__(self, marker: Marker) -> bool:
        return marker in (*self.before_source, *self.after_source, *self.decoder_start)


M2M100_PLACEMENT = TokenPlacement(("src",), ("eos",), ("eos", "tgt"))
"""NLLB and mBART-50 use this placement too."""
MBART_PLACEMENT = TokenPlacement((), ("eos", "src"), ("tgt",), ("tgt",))
MBART_PLACEMENT_WITH_BOS = TokenPlacement(("bos",), ("eos", "src"), ("tgt", "bos"), ("tgt",))
"""mBART's placement under --prepend-bos."""
OLD_NLLB_PLACEMENT = TokenPlacement((), ("eos", "src"), ("eos", "tgt"))
"""NLLB's placement under transformers' `legacy_behaviour`."""


@dataclass(frozen=True)
class Languages:
    names: tuple[str, ...]
    """The languages that have a token."""
    spelling: str
    """The format of a token, with {} for the language."""
    placement: TokenPlacement
    directions: tuple[Direction, ...] = ()
    """The trained directions. If this is empty, all directions between `names` were trained."""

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
        return self.spelling.format(self.model_name_for(language))

    def model_name_for(self, language: str) -> str:
        """Return the model's code for a language, which may be deu_Latn or de_DE for `de`."""
        if language in self.names or self.spelling in SPELLINGS.values():
            return language
        matches = [self.names[index] for index in match_language(self.names, language)]
        if len(matches) > 1:
            problem = f"this model has several forms of the language {language!r}."
            raise InputError(problem, f"Name one of them: {', '.join(matches)}.")
        return matches[0] if matches else language

    def _model_direction(self, direction: Direction) -> Direction:
        return self.model_name_for(direction[0]), self.model_name_for(direction[1])

    @property
    def symbols(self) -> list[str]:
        """The symbols that a dictionary must hold. fairseq's mBART style adds a mask symbol."""
        mask = ["<mask>"] if self.spelling == SPELLINGS["mbart"] else []
        return [*map(self.token, self.names), *mask]

    def extended(self, names: Iterable[str], directions: Iterable[Direction]) -> "Languages":
        """Return these languages, plus those that further training adds."""
        names = list(map(self.model_name_for, names))
        directions = list(map(self._model_direction, directions))
        for name in names:
            # A bare token such as `ar` would also be a piece of ordinary words.
            if self.spelling == BARE_SPELLING and "_" not in name and name not in self.names:
                raise InputError(
                    f"this model has no language {name!r}.",
                    f"Name one of {', '.join(self.names)}; or a new one, in the same form.",
                )
        if self.spelling == MARIAN_SPELLING:  # Only targets have tokens.
            names = [target for _, target in directions]
        trained = tuple(dict.fromkeys([*self.directions, *directions])) if self.directions else ()
        return replace(self, names=tuple(dict.fromkeys([*self.names, *names])), directions=trained)

    def narrowed(self, directions: Iterable[Direction]) -> "Languages":
        """Keep only the languages of these directions."""
        kept = tuple(map(self._model_direction, directions))
        used = set(chain.from_iterable(kept))
        return replace(self, names=tuple(n for n in self.names if n in used), directions=kept)

    def was_trained(self, direction: Direction) -> bool:
        return not self.directions or self._model_direction(direction) in self.directions

    def direction(self, source: str | None, target: str | None) -> Direction:
        """Check a user's choice. A side may be None if the model has only one language there."""
        return self._language(source, 0), self._language(target, 1)

    def require_known(self, source: str | None, target: str | None) -> None:
        for side, requested in enumerate((source, target)):
            if requested is not None:
                self._language(requested, side)

    def _language(self, requested: str | None, side: int) -> str:
        trained = list(dict.fromkeys(direction[side] for direction in self.directions))
        known = list(dict.fromkeys([*trained, *self.names]))
        if requested is None and len(trained) == 1:
            return trained[0]
        if requested is not None and (
            requested in known or self.model_name_for(requested) in known
        ):
            return requested
        role, flag = (("source", "-s"), ("target", "-t"))[side]
        problem = f"this model has several {role} languages, and none is chosen."
        if requested is not None:
            problem = f"this model has no {role} language {requested!r}."
        choices = ", ".join(trained or known)
        raise InputError(problem, f"Set {flag} ({role}_lang in Python) to one of: {choices}.")

    def require_agreement(self, flags: MultilingualOptions) -> None:
        """Refuse language-token flags that contradict how the model was trained."""
        stored = self.placement.to_flags() or {}
        stored["lang_tok_style"] = next(
            (k for k, v in SPELLINGS.items() if v == self.spelling), None
        )
        stored["prepend_bos"] = "bos" in self.placement
        for name, value in stored.items():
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
        placement = {place: tuple(markers) for place, markers in state["placement"].items()}
        directions = tuple((source, target) for source, target in state["directions"])
        return cls(
            tuple(state["names"]), state["spelling"], TokenPlacement(**placement), directions
        )
