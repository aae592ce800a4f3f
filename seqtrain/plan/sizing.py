"""The recipe `auto`, which chooses settings from the corpus's size and the job's batch size.

docs/recipes.md says which sizes have been measured.
"""

import math
from bisect import bisect
from typing import Any, NamedTuple

from seqtrain.config.multilingual import DirectionSamplingOptions
from seqtrain.config.train import TrainSettings
from seqtrain.preprocess.corpus import TextSize


class CorpusSize(NamedTuple):
    """The size of the training data, summed over all directions."""

    pairs: int
    tokens: int
    """The tokens of the longer side."""
    longest: int = 0
    epochs_per_pass: float = 1.0
    """More than 1 if an epoch covers only a part of the data."""
    directions: tuple[int, ...] = ()
    """The number of pairs in each direction."""

    @property
    def imbalance(self) -> float:
        """The size of the largest direction, divided by that of the smallest."""
        return max(self.directions, default=1) / max(1, min(self.directions, default=1))

    @property
    def has_low_resource_direction(self) -> bool:
        """Whether a direction has few tokens, and a much larger one to learn from."""
        if self.imbalance < _LEAST_IMBALANCE:
            return False
        return self.tokens * min(self.directions) / self.pairs < _FEW_TOKENS


class _Plan(NamedTuple):
    tokens: float
    pieces: float
    dropout: float
    batch: float
    """The tokens in one update."""
    passes: float
    """How often the run covers the corpus."""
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
"""A model overfits a smaller corpus, unless more than dropout regularises it."""
_LEAST_IMBALANCE = 4
# A low-resource direction is drawn many times, so the run needs more dropout, and is longer.
_LOW_RESOURCE_DROPOUT, _LOW_RESOURCE_PASSES = 0.1, 5.6
_MOST_REPEATS = 48
"""How often a run may repeat the pairs of a low-resource direction."""
_HIGHEST_TEMPERATURE = 5.0
# Maps a minimum number of tokens to the architecture and its layers on each side.
_MODELS = {
    0: ("transformer_small", 2),
    _FEW_TOKENS: ("transformer_small", 3),
    3_000_000: ("transformer_medium", 4),
    20_000_000: ("transformer", 6),
    300_000_000: ("transformer_wmt_en_de_big_t2t", 6),
}
_BYTES_PER_TOKEN = 4.7
_SMALLEST_BATCH, _LARGEST_BATCH = 512, 16_384
"""The range of --max-tokens."""
_FEWEST_TOKENS_TO_ACCUMULATE = 4_096
_ROOM_FOR_TAGS = 8
_VALIDATION_BATCH = 1_024
_TOKENS_BETWEEN_VALIDATIONS = 250_000
_MOST_WARMUP = 0.1
"""The largest share of a run that the warm-up may take."""


def vocabulary_size(text: TextSize) -> int:
    """Choose the number of pieces, of which at least half are longer than one character."""
    corpus = CorpusSize(text.pairs, max(1, round(text.bytes / _BYTES_PER_TOKEN)))
    return int(_rounded(max(_plan(corpus).pieces, 2 * text.alphabet)))


def model_values(corpus: CorpusSize) -> dict[str, Any]:
    arch, layers = _MODELS[max(least for least in _MODELS if least <= corpus.tokens)]
    dropout = round(_plan(corpus).dropout, 2)
    return {"arch": arch, "encoder_layers": layers, "decoder_layers": layers, "dropout": dropout}


def training_values(corpus: CorpusSize, settings: TrainSettings, workers: int) -> dict[str, Any]:
    """Choose the batch, the length and the optimiser. `settings` has the flags and the model.

    The values depend on a given --update-freq and on `workers` only through their product.
    """
    plan, values = _plan(corpus), _batch_values(corpus, settings, workers)
    max_tokens = _given_batch_tokens(corpus, settings) or values["max_tokens"]
    batch = min(max_tokens * workers * values["update_freq"][0], corpus.tokens)
    # A batch r times the planned one needs (1 + r) / 2 times the tokens (McCandlish et al., 2018).
    # So however many devices there are, a run keeps at least half of its updates.
    ratio = batch / min(plan.batch, corpus.tokens)
    updates = plan.passes * corpus.tokens * max(1, (1 + ratio) / 2) / batch
    values["max_update"] = updates = max(1, int(_rounded(updates)))

    updates_per_epoch = math.ceil(corpus.tokens / corpus.epochs_per_pass / batch)
    ends = {"max_update": settings.max_update, "max_epoch": settings.max_epoch * updates_per_epoch}
    updates = min((n for name, n in ends.items() if n and name in settings.given), default=updates)
    values["warmup_updates"] = int(min(_rounded(plan.warmup), _MOST_WARMUP * updates))
    values["validate_interval"] = max(1, _TOKENS_BETWEEN_VALIDATIONS // (updates_per_epoch * batch))
    # It needs equal widths, and a large model trains long enough to learn a lexicon by itself.
    values["lexical_init"] = settings.encoder_embed_dim == settings.decoder_embed_dim < 512
    if settings.lang_pairs:
        values["sampling_temperature"] = _temperature(corpus, plan.passes)
    is_small = corpus.tokens < _FEW_TOKENS
    values["rdrop_alpha"] = 2.0 if is_small else 0.0
    return values | _optimizer_values(
        settings, math.sqrt(2 * ratio / (1 + ratio)), is_small=is_small
    )


def _batch_values(corpus: CorpusSize, settings: TrainSettings, workers: int) -> dict[str, Any]:
    """Share the planned batch among the workers."""
    share = _plan(corpus).batch / workers
    if "update_freq" in settings.given:
        update_freq = settings.update_freq[0]
    elif max_tokens := _given_batch_tokens(corpus, settings):
        update_freq = max(1, int(share / max(max_tokens, _FEWEST_TOKENS_TO_ACCUMULATE)))
    else:
        update_freq = max(1, round(share / _LARGEST_BATCH))
    max_tokens = 2 ** round(
        math.log2(min(max(share / update_freq, _SMALLEST_BATCH), _LARGEST_BATCH))
    )
    # A pair that fits no batch would be skipped.
    limit = max(settings.max_source_positions, settings.max_target_positions)
    while max_tokens < min(corpus.longest + _ROOM_FOR_TAGS, limit):
        max_tokens *= 2
    valid_tokens = _VALIDATION_BATCH if max_tokens < _VALIDATION_BATCH else None
    return {
        "max_tokens": max_tokens,
        "update_freq": [update_freq],
        "max_tokens_valid": valid_tokens,
    }


def _given_batch_tokens(corpus: CorpusSize, settings: TrainSettings) -> int | None:
    """Estimate the tokens in a batch, if the flags set its size."""
    if settings.input_shapes:
        return max(rows * length for rows, length in settings.buckets)
    limits = [settings.max_tokens] if "max_tokens" in settings.given and settings.max_tokens else []
    if settings.batch_size:
        limits.append(settings.batch_size * math.ceil(corpus.tokens / max(1, corpus.pairs)))
    return min(limits, default=None)


def _optimizer_values(settings: TrainSettings, gain: float, *, is_small: bool) -> dict[str, Any]:
    """Small models get Muon. `gain` scales the learning rates for the size of the batch."""
    width = settings.decoder_embed_dim
    if "optimizer" in settings.given:
        uses_muon = settings.optimizer == "muon"
    else:
        is_asked_for = bool(settings.given & {"muon_lr", "muon_steps", "momentum"})
        uses_muon = is_asked_for or (width < 512 and not settings.fully_sharded)
    if not uses_muon:
        lr = 0.001 * min(4, max(512 / width, math.sqrt(512 / width))) * gain
        return {"optimizer": "adam", "lr": [_rounded(lr)], "weight_decay": 0.0}
    gain *= min(1, math.sqrt(128 / width))
    return {
        "optimizer": "muon",
        "lr": [_rounded((0.006 if is_small else 0.01) * gain)],
        "muon_lr": _rounded(0.014 * gain),
        "weight_decay": 0.2 if is_small else 0.1,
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
