"""Options for several directions in one model, and for several corpora in one direction."""

import math
import os
import re
from dataclasses import dataclass
from typing import Any, Literal

from seqtrain.config.conditions import Condition, choice, flag_of
from seqtrain.config.declarations import names_in, no_op, option
from seqtrain.config.effects import Effect
from seqtrain.config.options import Options, with_home
from seqtrain.config.parser import mapping
from seqtrain.errors import InputError
from seqtrain.imports import modules_in
from seqtrain.io.text import read_lines

MULTILINGUAL_TASK = "translation_multi_simple_epoch"
MBART_TASK = "translation_from_pretrained_bart"
FAIRSEQ_TASKS = ("translation", MULTILINGUAL_TASK, MBART_TASK)
TASKS = list(dict.fromkeys([*FAIRSEQ_TASKS, *modules_in("data/tasks")]))
"""The choices of --task. Each module of data/tasks is one, and `translation` runs fairseq's."""
NO_TAG = "-"

Direction = tuple[str, str]
"""Source language and target language."""


# Only `train` has --train-subset. The other commands accept the sampling flags and ignore them.
_BY_TEMPERATURE = Condition(
    "--sampling-method temperature",
    ("sampling_method", "train_subset"),
    lambda settings: settings.method_of_sampling == "temperature",
)


_RESAMPLED = Condition(
    "sampling weights, or --sampling-method temperature or uniform",
    ("sampling_method", "train_subset"),
    lambda settings: (
        settings.method_of_sampling in ("temperature", "uniform")
        or settings.sampling_weights
        or settings.sampling_weights_from_file
    ),
)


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

    affects = Effect.PREPARATION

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
                    "Write pairs such as en-de,en-pt_BR; a language's name cannot contain a dash.",
                )
            if self.lang_pairs.count(pair) > 1:
                raise InputError(f"--lang-pairs lists {pair} twice.")


@dataclass(kw_only=True)
class LanguageTokenOptions(Options):
    """Language tokens."""

    affects = Effect.LEARNING

    langs: list[str] = option(
        [],
        "languages that get a token, in the order of their ids (default: those of --lang-pairs)",
        parse=_names,
        metavar="LANG[,LANG...]",
        excludes="lang_dict",
    )
    lang_dict: str | None = option(
        None, "--langs as a file, with one language on each line", path="FILE", affects=Effect.NONE
    )
    encoder_langtok: Literal["src", "tgt"] | None = option(
        None,
        "start each source with the token of its own language, or of the target's (default: tgt, "
        "unless --decoder-langtok or fairseq's --task is given)",
        excludes=choice("task", MBART_TASK),
    )
    decoder_langtok: bool = option(
        False, "start each target with its language's token", excludes=choice("task", MBART_TASK)
    )
    lang_tok_style: Literal["multilingual", "mbart"] = option(
        "multilingual",
        "spell a language's token as __en__, or as [en] as mBART does",
        excludes=choice("task", MBART_TASK),
    )
    lang_tok_replacing_bos_eos: bool = option(
        False,
        "language tokens replace the source's end marker and the decoder's first input",
        excludes=choice("task", MBART_TASK),
    )


@dataclass(kw_only=True)
class DirectionSamplingOptions(Options):
    """Sampling of directions (no effect outside training)."""

    affects = Effect.LEARNING | Effect.BATCH_ORDER

    sampling_method: Literal["concat", "temperature", "uniform", "RoundRobin"] | None = option(
        None,
        "each direction's share of an epoch: in proportion to its size (concat, RoundRobin), "
        "flattened by --sampling-temperature, or equal (default: temperature; concat under "
        "fairseq's --task)",
        excludes=("sampling_weights", "sampling_weights_from_file"),
    )
    sampling_temperature: float = option(
        1.5,
        "shares are proportional to size ** (1 / T), so a higher value favours small directions",
        at_least=0.1,
        excludes=("sampling_weights", "sampling_weights_from_file"),
        needs=_BY_TEMPERATURE,
    )
    sampling_weights: dict[str, Any] = option(
        {},
        """each direction's share, in place of a method, as in '{"en-de": 2, "en-fr": 1}'""",
        parse=mapping,
        metavar="JSON",
        excludes="sampling_weights_from_file",
    )
    sampling_weights_from_file: str | None = option(
        None, "read --sampling-weights from this file", path="FILE"
    )
    virtual_data_size: int | None = option(
        None,
        "how many pairs are drawn at a time (default: enough to see the largest direction once, "
        "but at most 1.5 times all pairs)",
        at_least=1,
        needs=_RESAMPLED,
    )
    virtual_epoch_size: int | None = option(
        None, "cut the drawn pairs into epochs of this many", at_least=1
    )
    enable_lang_ids: bool = no_op(False, "the Transformer reads no language ids")
    enable_reservsed_directions_shared_datasets: bool = no_op(
        False, "a reversed pair always maps the same files"
    )


@dataclass(kw_only=True)
class MultilingualOptions(LanguagePairOptions, LanguageTokenOptions, DirectionSamplingOptions):
    """Task and dictionaries."""

    affects = Effect.NONE

    task: str = option(
        "translation",
        f"{MULTILINGUAL_TASK} gives --lang-pairs fairseq's defaults, sampling and validation "
        f"loss; {MBART_TASK} places the tokens of --langs as mBART does",
        choices=TASKS,
        affects=Effect.LEARNING | Effect.BATCH_ORDER,
    )
    prepend_bos: bool = option(
        False,
        "under mBART's task, start sources and targets with <s>",
        needs=choice("task", MBART_TASK),
        affects=Effect.LEARNING,
    )
    fixed_dictionary: str | None = option(
        None,
        "dictionary of all languages, in place of dict.LANG.txt",
        path="FILE",
        excludes=("source_dict", "target_dict"),
    )
    source_dict: str | None = option(None, "dictionary of all source languages", path="FILE")
    target_dict: str | None = option(None, "dictionary of all target languages", path="FILE")
    source_tag: str | None = option(
        None,
        "start each source with this one of the model's --corpus-tags; in training, it marks the "
        "validation sources",
        metavar="TAG",
        affects=Effect.VALIDATION,
    )

    @property
    def as_fairseq(self) -> bool:
        """Whether several directions are to be trained exactly as fairseq trains them."""
        return self.task == MULTILINGUAL_TASK

    @property
    def method_of_sampling(self) -> str:
        return self.sampling_method or ("concat" if self.as_fairseq else "temperature")


@dataclass(kw_only=True)
class MixingOptions(MultilingualOptions):
    """Several corpora."""

    affects = Effect.NONE  # They are part of the data's fingerprint.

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
                    f"--corpus-tags has {tag!r}, but a tag is one word, and not a special symbol.",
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
    """Return the weight of each of `pairs`, if the flags give any. fairseq writes main:en-de."""
    path, listed = options.sampling_weights_from_file, options.sampling_weights
    if path:
        try:
            listed = mapping("\n".join(read_lines(path)))
        except ValueError:
            remedy = 'Write one such as {"en-de": 2, "en-fr": 1}.'
            raise InputError("this is not a JSON object.", remedy, path) from None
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
