"""Several directions in one model, and several corpora in one direction."""

import math
import os
import re
from dataclasses import dataclass
from typing import Any, Literal

from seqtrain.config.options import Options, flag_of, names_in, option, unused_under, with_home
from seqtrain.config.parser import mapping
from seqtrain.errors import InputError
from seqtrain.io.text import read_lines

MULTILINGUAL_TASK = "translation_multi_simple_epoch"
MBART_TASK = "translation_from_pretrained_bart"
NO_TAG = "-"

Direction = tuple[str, str]
"""Source language and target language."""


def _names(word: str) -> list[str]:
    return re.findall(r"[^,\s]+", word)


def _pairs(word: str) -> list[str]:
    path = with_home(word)
    pairs = _names(" ".join(read_lines(path)) if os.path.isfile(path) else word)
    if not pairs:
        raise ValueError("expected pairs such as en-de,en-fr, or a file that lists them")
    return pairs


@dataclass(kw_only=True)
class LanguagePairOptions(Options):
    """Several directions."""

    lang_pairs: list[str] = option(
        [],
        "directions of one model, such as en-de,en-fr,de-en, or a file that lists them",
        parse=_pairs,
        metavar="PAIR[,PAIR...]",
    )

    @property
    def directions(self) -> list[Direction]:
        return [(pair.partition("-")[0], pair.partition("-")[2]) for pair in self.lang_pairs]

    def check(self) -> None:
        for pair in self.lang_pairs:
            if not re.fullmatch(r"[^-/\\]+-[^-/\\]+", pair):
                raise InputError(
                    f"--lang-pairs has {pair!r}, which is neither SOURCE-TARGET nor a file.",
                    "Write pairs such as en-de,en-pt_BR; a language's name holds no dash.",
                )
            if self.lang_pairs.count(pair) > 1:
                raise InputError(f"--lang-pairs lists {pair} twice.")


@dataclass(kw_only=True)
class LanguageTokenOptions(Options):
    """Language tokens."""

    langs: list[str] = option(
        [],
        "languages that get a token, in the order of their ids (default: those of --lang-pairs)",
        parse=_names,
        metavar="LANG[,LANG...]",
    )
    lang_dict: str | None = option(None, "--langs as a file, one on each line", metavar="FILE")
    encoder_langtok: Literal["src", "tgt"] | None = option(
        None,
        "start each source with the token of its own language, or of the target's (default: tgt, "
        "unless --decoder-langtok or fairseq's --task is given)",
    )
    decoder_langtok: bool = option(False, "start each target with its language's token")
    lang_tok_style: Literal["multilingual", "mbart"] = option(
        "multilingual", "spell a token __en__, or as mBART does, [en]"
    )
    lang_tok_replacing_bos_eos: bool = option(
        False, "the tokens replace the source's end marker and the decoder's first input"
    )

    def check(self) -> None:
        if self.langs and self.lang_dict:
            raise InputError("--langs and --lang-dict exclude each other.")


@dataclass(kw_only=True)
class DirectionSamplingOptions(Options):
    """Sampling of directions (no effect outside training)."""

    sampling_method: Literal["concat", "temperature", "uniform", "RoundRobin"] | None = option(
        None,
        "a direction's share of an epoch: its size's (concat, RoundRobin), that flattened by "
        "--sampling-temperature, or equal (default: temperature; concat under fairseq's --task)",
    )
    sampling_temperature: float = option(
        1.5,
        "shares go with size ** (1 / T), so a higher one favours small directions",
        at_least=0.1,
    )
    sampling_weights: dict[str, Any] = option(
        {},
        """each direction's share, in place of a method, as in '{"en-de": 2, "en-fr": 1}'""",
        parse=mapping,
        metavar="JSON",
    )
    sampling_weights_from_file: str | None = option(None, "the same from a file", metavar="FILE")
    virtual_data_size: int | None = option(
        None,
        "pairs that are drawn at a time (default: so that the largest direction is seen once, but "
        "at most 1.5 times all pairs)",
        at_least=1,
    )
    virtual_epoch_size: int | None = option(
        None, "cut what is drawn into epochs of this many pairs", at_least=1
    )
    enable_lang_ids: bool = option(False, "no effect: the Transformer reads no language ids")
    enable_reservsed_directions_shared_datasets: bool = option(
        False, "no effect: a reversed pair always maps the same files"
    )


@dataclass(kw_only=True)
class MultilingualOptions(LanguagePairOptions, LanguageTokenOptions, DirectionSamplingOptions):
    """Task and dictionaries."""

    task: Literal[
        "translation", "translation_multi_simple_epoch", "translation_from_pretrained_bart"
    ] = option(
        "translation",
        "the second gives --lang-pairs fairseq's defaults, draws and validation loss; the third "
        "places the tokens of --langs as mBART does",
    )
    prepend_bos: bool = option(False, "under mBART's task, start sources and targets with <s>")
    fixed_dictionary: str | None = option(
        None, "dictionary of all languages, in place of dict.LANG.txt", metavar="FILE"
    )
    source_dict: str | None = option(None, "the same for all sources", metavar="FILE")
    target_dict: str | None = option(None, "the same for all targets", metavar="FILE")
    source_tag: str | None = option(
        None,
        "one of the model's --corpus-tags, to start each source with; in training, those of "
        "validation",
        metavar="TAG",
    )

    @property
    def as_fairseq(self) -> bool:
        """Whether several directions are to be trained exactly as fairseq trains them."""
        return self.task == MULTILINGUAL_TASK

    @property
    def method_of_sampling(self) -> str:
        return self.sampling_method or ("concat" if self.as_fairseq else "temperature")

    def check(self) -> None:
        if self.fixed_dictionary and (self.source_dict or self.target_dict):
            raise InputError("--fixed-dictionary excludes --source-dict and --target-dict.")
        if self.prepend_bos and self.task != MBART_TASK:
            raise InputError(f"--prepend-bos needs --task {MBART_TASK}.")
        placing = self.given & (names_in(LanguageTokenOptions) - {"langs", "lang_dict"})
        if placing and self.task == MBART_TASK:
            problem = f"--task {MBART_TASK} settles what {flag_of(min(placing))} would choose."
            raise InputError(problem, "Leave out one of them.")


@dataclass(kw_only=True)
class MixingOptions(MultilingualOptions):
    """Several corpora."""

    corpus_weights: list[float] = option(
        [],
        "for each training corpus, how often an epoch holds each of its pairs, such as 2 0.5",
        above=0,
        at_most=100_000,
    )
    corpus_tags: list[str] = option(
        [],
        f"for each training corpus, a token that starts its sources, or {NO_TAG} for none",
        metavar="TAG",
    )

    @property
    def mixes_corpora(self) -> bool:
        return bool(self.corpus_weights or self.corpus_tags)

    def unused(self) -> dict[str, InputError]:
        by_method = {
            "sampling_temperature": ["temperature"],
            "virtual_data_size": ["temperature", "uniform"],
        }
        if not (self.sampling_weights or self.sampling_weights_from_file):
            return unused_under("--sampling-method", self.method_of_sampling, by_method)
        names = ["sampling_method", "sampling_temperature"]
        names += ["sampling_weights"] if self.sampling_weights_from_file else []
        return {
            name: InputError(
                f"{flag_of(name)} means nothing, as weights are given for the directions.",
                "Leave out one of them.",
            )
            for name in names
        }

    def check(self) -> None:
        weights, tags = self.corpus_weights, self.corpus_tags
        if weights and tags and len(weights) != len(tags):
            raise InputError(
                f"--corpus-weights has {len(weights)} values, and --corpus-tags {len(tags)}.",
                f"Give one for each corpus; {NO_TAG} stands for no tag.",
            )
        for tag in tags:
            if tag.split() != [tag] or tag in ("<s>", "</s>", "<pad>", "<unk>"):
                raise InputError(
                    f"--corpus-tags has {tag!r}, but a tag is one word, and no special symbol.",
                    "Use one such as '<bt>'.",
                )
        if self.lang_pairs:
            return
        if self.task == MULTILINGUAL_TASK:
            raise InputError(f"--task {self.task} needs --lang-pairs.")
        given = self.given & names_in(LanguageTokenOptions, DirectionSamplingOptions)
        given -= {"enable_lang_ids", "enable_reservsed_directions_shared_datasets"}  # no-ops
        if given := given - ({"langs", "lang_dict"} if self.task == MBART_TASK else set()):
            raise InputError(f"{flag_of(min(given))} needs --lang-pairs.")


def sampling_weights(options: MultilingualOptions, pairs: list[str]) -> list[float] | None:
    """One for each of `pairs`, if the flags give any. fairseq names a pair main:en-de."""
    path, listed = options.sampling_weights_from_file, options.sampling_weights
    if path:
        try:
            listed = mapping("\n".join(read_lines(path)))
        except ValueError:
            remedy = 'Write one such as {"en-de": 2, "en-fr": 1}.'
            raise InputError("this is no JSON object.", remedy, path) from None
    elif not listed:
        return None
    by_pair = {str(key).removeprefix("main:"): weight for key, weight in listed.items()}
    for pair in pairs:
        weight = by_pair.get(pair)
        if not (isinstance(weight, int | float) and 0 < weight < math.inf):
            shown = repr(weight) if pair in by_pair else "missing"
            problem = f"the sampling weight of {pair} is {shown}."
            raise InputError(problem, "Give each of --lang-pairs a number above 0.", path)
    return [by_pair[pair] for pair in pairs]
