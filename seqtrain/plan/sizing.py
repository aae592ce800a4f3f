"""The rule of the recipe `auto`, which docs/recipes.md explains.

The corpus's size decides the vocabulary, the model, and how many passes to expect. A time budget
may allow other passes, and only a smaller model. The rest follows from the tokens to be trained on.
"""

import math
from typing import Any

from seqtrain.config.model import ModelOptions, architecture_defaults
from seqtrain.config.multilingual import DirectionSamplingOptions
from seqtrain.config.train import TrainSettings
from seqtrain.plan.corpus_size import CorpusSize
from seqtrain.plan.run_length import (
    affordable_tokens,
    layer_parameters,
    needs_an_end,
    rounded,
    schedule_values,
)
from seqtrain.preprocess.corpus import TextSize

# Each model's architecture, layers on each side and feed-forward width, the smallest first.
_MODELS = (
    *(("transformer_small", layers, 256) for layers in (2, 3, 4)),
    *(("transformer_medium", layers, 1024) for layers in (3, 4, 6)),
    ("transformer", 6, 2048),
    ("transformer_wmt_en_de_big_t2t", 6, 4096),
)
_TRAINED_TOKENS_PER_PARAMETER = 5
"""With fewer, the next smaller model learns more in the same time."""
_PIECES, _PARAMETERS = 9.0, 3_800
"""The vocabulary and the largest model are these multiples of the root of the corpus's tokens."""
_BATCH = 0.45
"""A batch is this multiple of the root of the tokens that the run trains on."""
_MOST_PIECES, _FEWEST_PLANNED_TOKENS = 32_000, 1_024
_PASSES, _AT_TOKENS = 30, 450_000
"""A corpus of 450,000 tokens needs about 30 passes. One 32 times as large needs half as many."""
_PASSES_PER_DROPOUT, _LEAST_DROPOUT, _MOST_DROPOUT = 330, 0.01, 0.3
_SHORT_RUN = 1_500_000
"""The learning rates suit a run of this many tokens. A longer one gets lower rates."""
_DECAYS, _MOST_WEIGHT_DECAY = 2.0, 0.1
"""Over a run, weight decay alone would shrink the weights by a factor of exp(_DECAYS)."""
_FEWEST_WARMUP = 50

_BYTES_PER_TOKEN = 4.7
_SMALLEST_BATCH, _LARGEST_BATCH = 512, 16_384
"""The range of --max-tokens."""
_FEWEST_TOKENS_TO_ACCUMULATE = 4_096
_ROOM_FOR_TAGS = 8
_VALIDATION_BATCH = 1_024
_TOKENS_BETWEEN_VALIDATIONS = 250_000
_FEW_TOKENS, _LEAST_IMBALANCE = 150_000, 4
"""A low-resource direction has few tokens, and a much larger one to learn from."""
_MOST_REPEATS = 48
"""How often a run may repeat the pairs of a low-resource direction."""
_HIGHEST_TEMPERATURE = 5.0


def vocabulary_size(text: TextSize) -> int:
    """Choose the number of pieces, of which at least half are longer than one character."""
    pieces = min(_PIECES * math.sqrt(text.bytes / _BYTES_PER_TOKEN), _MOST_PIECES)
    return int(rounded(max(pieces, 2 * text.alphabet)))


def model_values(corpus: CorpusSize, pieces: int, work: float | None) -> dict[str, Any]:
    """Choose the largest model that the corpus can feed, and that `work` operations can train."""

    def fits(values: dict[str, Any]) -> bool:
        model = ModelOptions.from_dict(architecture_defaults(values) | values)
        tokens = affordable_tokens(work, model, pieces) if work else math.inf
        most = _PARAMETERS * math.sqrt(corpus.tokens)
        return layer_parameters(model) <= min(most, tokens / _TRAINED_TOKENS_PER_PARAMETER)

    models = [
        {"arch": arch, "encoder_layers": layers, "decoder_layers": layers}
        | {"encoder_ffn_embed_dim": ffn_width, "decoder_ffn_embed_dim": ffn_width}
        for arch, layers, ffn_width in _MODELS
    ]
    return next(filter(fits, reversed(models)), models[0])


def training_values(
    corpus: CorpusSize, pieces: int, work: float | None, settings: TrainSettings, workers: int
) -> dict[str, Any]:
    """Choose the batch, the regularisation and the optimiser. `settings` has flags and model.

    The values depend on a given --update-freq and on `workers` only through their product.
    """
    width = settings.decoder_embed_dim
    tokens = corpus.tokens * _PASSES * (_AT_TOKENS / max(corpus.tokens, 10_000)) ** 0.2
    if work:
        tokens = affordable_tokens(work, settings, pieces)
    planned = max(_FEWEST_PLANNED_TOKENS, _BATCH * math.sqrt(tokens))
    values = _batch_values(corpus, planned, settings, workers)
    max_tokens = corpus.given_batch_tokens(settings) or values["max_tokens"]
    batch = min(max_tokens * workers * values["update_freq"][0], corpus.tokens)
    # A batch r times the planned one needs (1 + r) / 2 times the tokens (McCandlish et al., 2018).
    ratio = batch / min(planned, corpus.tokens)
    updates_per_epoch = corpus.updates_per_epoch(batch)
    updates = tokens / batch * (1 if work else max(1, (1 + ratio) / 2))
    if ends := list(filter(None, (settings.max_update, settings.max_epoch * updates_per_epoch))):
        updates = min(ends)
    elif needs_an_end(settings):
        values["max_update"] = max(1, int(rounded(updates)))

    passes = updates * batch / corpus.tokens
    dropout = min(passes / _PASSES_PER_DROPOUT * width / 128, _MOST_DROPOUT)
    gain = math.sqrt(2 * ratio / (1 + ratio))
    return values | {
        "dropout": max(_LEAST_DROPOUT, round(dropout, 2)),
        # It needs equal widths, and a large model trains long enough to learn a lexicon by itself.
        "lexical_init": settings.encoder_embed_dim == width < 512,
        "local_init": width < 512,
        **schedule_values(
            corpus, settings, updates, batch, _FEWEST_WARMUP, _TOKENS_BETWEEN_VALIDATIONS
        ),
        **_optimizer_values(settings, gain, updates, batch),
        **({"sampling_temperature": _temperature(corpus, passes)} if settings.lang_pairs else {}),
    }


def _batch_values(
    corpus: CorpusSize, planned: float, settings: TrainSettings, workers: int
) -> dict[str, Any]:
    """Share the planned batch among the workers."""
    share = planned / workers
    if "update_freq" in settings.given:
        update_freq = settings.update_freq[0]
    elif max_tokens := corpus.given_batch_tokens(settings):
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


def _optimizer_values(
    settings: TrainSettings, gain: float, updates: float, batch: int
) -> dict[str, Any]:
    """Small models get Muon. `gain` scales the learning rates for the size of the batch."""
    width = settings.decoder_embed_dim
    if "optimizer" in settings.given:
        uses_muon = settings.optimizer == "muon"
    else:
        is_asked_for = bool(settings.given & {"muon_lr", "muon_steps", "momentum"})
        uses_muon = is_asked_for or (width < 512 and not settings.fully_sharded)
    if not uses_muon:
        lr = 0.001 * min(4, max(512 / width, math.sqrt(512 / width))) * gain
        return {"optimizer": "adam", "lr": [rounded(lr)], "weight_decay": 0.0}
    gain *= min(1, math.sqrt(128 / width)) * min(1, _SHORT_RUN / (updates * batch)) ** 0.15
    return {
        "optimizer": "muon",
        "lr": [rounded(0.004 * gain)],
        "muon_lr": rounded(0.014 * gain),
        "weight_decay": rounded(min(_DECAYS / (0.014 * gain * updates), _MOST_WEIGHT_DECAY)),
    }


def _temperature(corpus: CorpusSize, passes: float) -> float:
    """At T, the smallest direction is drawn imbalance ** (1 - 1 / T) times an epoch."""
    usual = DirectionSamplingOptions.sampling_temperature
    smallest = corpus.tokens * min(corpus.directions, default=0) / max(1, corpus.pairs)
    if corpus.imbalance < _LEAST_IMBALANCE or smallest >= _FEW_TOKENS:
        return usual
    exponent = 1 - math.log(_MOST_REPEATS / passes, corpus.imbalance)
    return max(usual, rounded(1 / max(exponent, 1 / _HIGHEST_TEMPERATURE)))
