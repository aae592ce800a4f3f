"""The recipe `auto`: settings as a function of the corpus and of the batch that a job has.

docs/recipes.md says which sizes have been measured.
"""

import math
from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seqtrain.config.multilingual import DirectionSamplingOptions
from seqtrain.config.train import TrainSettings


class CorpusSize(NamedTuple):
    """Of all directions together."""

    pairs: int
    tokens: int
    """On the longer side."""
    longest: int = 0
    epochs_a_pass: float = 1.0
    """Above 1 where an epoch takes only a part."""
    directions: tuple[int, ...] = ()
    """The pairs of each."""

    @property
    def imbalance(self) -> float:
        """How many times the smallest direction's pairs the largest has."""
        return max(self.directions, default=1) / max(1, min(self.directions, default=1))

    @property
    def has_low_resource_direction(self) -> bool:
        """One with few tokens, which can learn from a much larger one."""
        if self.imbalance < _LEAST_IMBALANCE:
            return False
        return self.tokens * min(self.directions) / self.pairs < _FEW_TOKENS


class _Plan(NamedTuple):
    tokens: float
    pieces: float
    dropout: float
    batch: float
    """Tokens an update."""
    passes: float
    """Over the corpus."""
    warmup: float


# A corpus between two rows gets values between theirs, on a logarithmic scale.
_PLANS = [
    _Plan(8_000, 1_500, 0.3, 512, 30, 50),
    _Plan(17_000, 2_400, 0.27, 512, 22, 50),
    _Plan(65_000, 4_000, 0.17, 1_024, 14, 60),
    _Plan(450_000, 8_000, 0.05, 1_024, 3.5, 100),
    _Plan(1_400_000, 12_000, 0.01, 2_048, 3.4, 100),
    _Plan(5_000_000, 16_000, 0.1, 4_096, 8, 400),
    _Plan(30_000_000, 32_000, 0.2, 16_384, 20, 2_000),
    _Plan(130_000_000, 32_000, 0.1, 32_768, 20, 4_000),
    _Plan(1_000_000_000, 32_000, 0.1, 65_536, 8, 4_000),
    _Plan(3_000_000_000, 32_000, 0.1, 131_072, 4, 4_000),
]
_FEW_TOKENS = 150_000
"""A model learns fewer by heart, unless it is held back by more than dropout."""
_LEAST_IMBALANCE = 4
# A low-resource direction is drawn many times, so the run needs more dropout, and is longer.
_LOW_RESOURCE_DROPOUT, _LOW_RESOURCE_PASSES = 0.1, 5.6
_MOST_REPEATS = 48
"""Of a low-resource direction, in a run that has the planned passes over the largest one."""
_HIGHEST_TEMPERATURE = 5.0
# From this many tokens on: the architecture, and its layers on each side.
_MODELS = {
    0: ("transformer_small", 2),
    _FEW_TOKENS: ("transformer_small", 3),
    3_000_000: ("transformer_medium", 4),
    20_000_000: ("transformer", 6),
    300_000_000: ("transformer_wmt_en_de_big_t2t", 6),
}
_BYTES_A_TOKEN = 4.7
_FEWEST_SLOTS, _MOST_SLOTS = 512, 16_384
"""Of one worker's batch."""
_FEWEST_SLOTS_TO_ACCUMULATE = 4_096
_ROOM_FOR_TAGS = 8
_VALIDATION_SLOTS = 1_024
_TOKENS_BETWEEN_VALIDATIONS = 250_000
_MOST_WARMUP = 0.1
"""Its share of a run."""


@dataclass(frozen=True)
class Sizing:
    """What the recipe goes by. Its methods give values by option name."""

    corpus: CorpusSize
    pieces: int | None = None
    workers: int = 1
    kept: Mapping[str, Any] = field(default_factory=dict)
    """What it gave the run that this job goes on with, which had `kept_workers`."""
    kept_workers: int = 1

    @classmethod
    def of_text(cls, pairs: int, text_bytes: int, alphabet: int) -> "Sizing":
        """Before there are tokens to count. At least half of the pieces are several characters."""
        corpus = CorpusSize(pairs, max(1, round(text_bytes / _BYTES_A_TOKEN)))
        return cls(corpus, int(_rounded(max(_plan(corpus).pieces, 2 * alphabet))))

    def model_values(self) -> dict[str, Any]:
        arch, layers = _MODELS[max(least for least in _MODELS if least <= self.corpus.tokens)]
        return {
            "spm_vocab_size": self.pieces,
            "arch": arch,
            "encoder_layers": layers,
            "decoder_layers": layers,
            "dropout": round(_plan(self.corpus).dropout, 2),
        }

    def values(self, settings: TrainSettings) -> dict[str, Any]:
        """`settings` has the user's flags, and the model that results from them."""
        values = {**self.model_values(), **_training_values(self.corpus, settings, self.workers)}
        if self.kept:
            batches = self.kept["update_freq"][0] * self.kept_workers
            values |= {**self.kept, "update_freq": [max(1, round(batches / self.workers))]}
        return values


def _training_values(corpus: CorpusSize, settings: TrainSettings, workers: int) -> dict[str, Any]:
    """They depend on a given --update-freq and on `workers` only through their product."""
    plan, values = _plan(corpus), _batch_values(corpus, settings, workers)
    slots = _given_slots(corpus, settings) or values["max_tokens"]
    batch = min(slots * workers * values["update_freq"][0], corpus.tokens)
    # A batch r times the planned one needs (1 + r) / 2 times the tokens (McCandlish et al., 2018).
    # So however many devices there are, a run keeps half of its updates.
    ratio = batch / min(plan.batch, corpus.tokens)
    updates = plan.passes * corpus.tokens * max(1, (1 + ratio) / 2) / batch
    values["max_update"] = updates = max(1, int(_rounded(updates)))

    updates_an_epoch = math.ceil(corpus.tokens / corpus.epochs_a_pass / batch)
    ends = {"max_update": settings.max_update, "max_epoch": settings.max_epoch * updates_an_epoch}
    updates = min((n for name, n in ends.items() if n and name in settings.given), default=updates)
    values["warmup_updates"] = int(min(_rounded(plan.warmup), _MOST_WARMUP * updates))
    values["validate_interval"] = max(1, _TOKENS_BETWEEN_VALIDATIONS // (updates_an_epoch * batch))
    # It needs one width, and a large model has the time to find a lexicon by itself.
    values["lexical_init"] = settings.encoder_embed_dim == settings.decoder_embed_dim < 512
    if settings.lang_pairs:
        values["sampling_temperature"] = _temperature(corpus, plan.passes)
    is_few = corpus.tokens < _FEW_TOKENS
    values["rdrop_alpha"] = 2.0 if is_few else 0.0
    return values | _optimizer_values(settings, math.sqrt(2 * ratio / (1 + ratio)), is_few=is_few)


def _batch_values(corpus: CorpusSize, settings: TrainSettings, workers: int) -> dict[str, Any]:
    """The planned batch, shared among the workers."""
    share = _plan(corpus).batch / workers
    if "update_freq" in settings.given:
        update_freq = settings.update_freq[0]
    elif slots := _given_slots(corpus, settings):
        update_freq = max(1, int(share / max(slots, _FEWEST_SLOTS_TO_ACCUMULATE)))
    else:
        update_freq = max(1, round(share / _MOST_SLOTS))
    slots = 2 ** round(math.log2(min(max(share / update_freq, _FEWEST_SLOTS), _MOST_SLOTS)))
    # A pair that no batch holds would be left out.
    limit = max(settings.max_source_positions, settings.max_target_positions)
    while slots < min(corpus.longest + _ROOM_FOR_TAGS, limit):
        slots *= 2
    valid_slots = _VALIDATION_SLOTS if slots < _VALIDATION_SLOTS else None
    return {"max_tokens": slots, "update_freq": [update_freq], "max_tokens_valid": valid_slots}


def _given_slots(corpus: CorpusSize, settings: TrainSettings) -> int | None:
    """About how many tokens a batch has, if flags size it."""
    if settings.input_shapes:
        return max(rows * length for rows, length in settings.buckets)
    limits = [settings.max_tokens] if "max_tokens" in settings.given and settings.max_tokens else []
    if settings.batch_size:
        limits.append(settings.batch_size * math.ceil(corpus.tokens / max(1, corpus.pairs)))
    return min(limits, default=None)


def _optimizer_values(settings: TrainSettings, gain: float, *, is_few: bool) -> dict[str, Any]:
    """Muon for the small models, where it is measured. `gain` is the batch's share in the rate."""
    width = settings.decoder_embed_dim
    if "optimizer" in settings.given:
        uses_muon = settings.optimizer == "muon"
    else:
        is_asked_for = bool(settings.given & {"muon_lr", "muon_steps", "momentum"})
        uses_muon = is_asked_for or (width < 512 and not settings.fully_sharded)
    if not uses_muon:
        rate = 0.001 * min(4, max(512 / width, math.sqrt(512 / width))) * gain
        return {"optimizer": "adam", "lr": [_rounded(rate)], "weight_decay": 0.0}
    gain *= min(1, math.sqrt(128 / width))
    return {
        "optimizer": "muon",
        "lr": [_rounded((0.006 if is_few else 0.01) * gain)],
        "muon_lr": _rounded(0.014 * gain),
        "weight_decay": 0.2 if is_few else 0.1,
    }


def _temperature(corpus: CorpusSize, passes: float) -> float:
    """At T, the smallest direction is drawn imbalance ** (1 - 1 / T) times an epoch."""
    usual = DirectionSamplingOptions.sampling_temperature
    if not corpus.has_low_resource_direction:
        return usual
    exponent = 1 - math.log(_MOST_REPEATS / passes, corpus.imbalance)
    return max(usual, _rounded(1 / max(exponent, 1 / _HIGHEST_TEMPERATURE)))


def _plan(corpus: CorpusSize) -> _Plan:
    plan = _interpolated(corpus.tokens)
    if not corpus.has_low_resource_direction:
        return plan
    return plan._replace(
        dropout=max(plan.dropout, _LOW_RESOURCE_DROPOUT),
        passes=max(plan.passes, _LOW_RESOURCE_PASSES),
    )


def _interpolated(tokens: float) -> _Plan:
    after = min(max(bisect([plan.tokens for plan in _PLANS], tokens), 1), len(_PLANS) - 1)
    low, high = _PLANS[after - 1], _PLANS[after]
    share = min(max(math.log(tokens / low.tokens, high.tokens / low.tokens), 0), 1)
    return _Plan(*(a * (b / a) ** share for a, b in zip(low, high, strict=True)))


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
