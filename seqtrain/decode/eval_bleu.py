"""Translates and scores a validation set during training, for --eval-bleu."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from seqtrain.backends.base import Backend
from seqtrain.config.data import BatchOptions, TokenizerOptions
from seqtrain.config.search import LENGTH_LIMIT, BleuOptions, EvalBleuOptions
from seqtrain.data.dataset import Dataset
from seqtrain.data.sampler import BatchSampler
from seqtrain.data.text_profile import usable_lengths
from seqtrain.decode.generator import SequenceGenerator
from seqtrain.decode.length_limits import with_limit_above
from seqtrain.decode.references import ReferenceTexts
from seqtrain.decode.scoring import Scorer
from seqtrain.decode.search import Hypothesis
from seqtrain.decode.text import Detokenizer, sources_of
from seqtrain.errors import InputError
from seqtrain.metrics.log import muted
from seqtrain.model.transformer import Transformer
from seqtrain.text.tokenizer import Tokenizer
from seqtrain.text.vocabulary import DirectedVocabulary

logger = logging.getLogger(__name__)

_SAMPLES = 3
_DETOKENIZER_SETTINGS = ("source_lang", "target_lang", "moses_no_dash_splits", "moses_no_escape")


class BleuValidator:
    def __init__(
        self,
        options: EvalBleuOptions,
        vocabulary: DirectedVocabulary,
        needed: Sequence[str] = (),
        *,
        fits_limit: bool = False,
    ) -> None:
        """`needed` names the scores to compute even if --add-metrics does not list them.

        With `fits_limit`, the references decide the default length limit, in place of fairseq's.
        """
        self._search, self._vocabulary = options.eval_bleu_search(), vocabulary
        self._fits_limit = fits_limit and not self._search.given & LENGTH_LIMIT
        self._prints_samples = options.eval_bleu_print_samples
        tokenizer = _target_tokenizer(options, vocabulary)
        self._detokenizer = Detokenizer(vocabulary.target, tokenizer, options.eval_bleu_remove_bpe)
        bleu = BleuOptions.from_dict(vars(options))
        if options.eval_tokenized_bleu:
            bleu.sacrebleu_tokenizer = "none"
        self._scorer = Scorer(bleu, vocabulary.target_lang, needed)
        self._has_scored = False
        # Decoding sets the thread count, which changes MKL's mode. Set it now, so that a resumed
        # run trains in the same mode as an uninterrupted one.
        torch.set_num_threads(torch.get_num_threads())

    def score(
        self, model: Transformer, backend: Backend, dataset: Dataset, batch_options: BatchOptions
    ) -> dict[str, float]:
        """Translate this worker's share of the batches, and return the whole dataset's scores.

        Every worker must call this. They exchange summed statistics, whose size does not depend on
        the text.
        """
        if dataset.target is None:
            raise InputError(
                f"--eval-bleu needs references, but {dataset.name} has no target side."
            )
        texts = ReferenceTexts(dataset, self._detokenizer)
        # SPMD runs one program on all hosts, so each must translate every sentence.
        workers = 1 if backend.name == "spmd" else backend.group.size
        best = self._translate_share(
            model, backend, dataset, _dynamic_batch_options(batch_options), workers
        )
        gathered = backend.group.gather(self._statistics(best, texts))
        shares = [share for share in gathered[:workers] if share]
        if not shares:
            raise InputError(f"--eval-bleu found no pair to translate in {dataset.name}.")
        scores = self._scorer.scores([share["sums"] for share in shares])
        for name, score in scores.items():
            note = f"; {texts.describe()}" if name == "bleu" else ""
            logger.info(f"{dataset.name}: {score}{note}")
        if at_limit := sum(share["at_limit"] for share in shares):
            logger.info(
                f"{dataset.name}: {at_limit:,} translation(s) reached the length limit, which "
                "max_len_a and max_len_b set in --eval-bleu-args"
            )
        return {name: score.value for name, score in scores.items()}

    def _statistics(
        self, best: dict[int, Hypothesis], texts: ReferenceTexts
    ) -> dict[str, Any] | None:
        """Return what this worker sends to the others, or None if it translated nothing."""
        if not best:
            return None
        numbers = sorted(best)
        hypotheses = [self._detokenizer.text(best[number].tokens) for number in numbers]
        references = [texts[number] for number in numbers]
        if not self._has_scored:
            self._scorer.suggest_tokenizer(references)
            self._has_scored = True
        if self._prints_samples:
            for hypothesis, reference in zip(hypotheses[:_SAMPLES], references, strict=False):
                logger.info(f"example hypothesis: {hypothesis}")
                logger.info(f"example reference: {reference}")
        return {
            "sums": self._scorer.sums(hypotheses, [references]),
            "at_limit": sum(hypothesis.reached_limit for hypothesis in best.values()),
        }

    def _translate_share(
        self,
        model: Transformer,
        backend: Backend,
        dataset: Dataset,
        batch_options: BatchOptions,
        workers: int,
    ) -> dict[int, Hypothesis]:
        """Return the best translation of each sentence in this worker's batches, by its number."""
        search = self._search
        if self._fits_limit:
            whole = dataset.drawn_from or dataset  # On XLA, all directions then share their shapes.
            lengths = usable_lengths(whole, self._vocabulary.shared, model.options)
            search = with_limit_above(search, *lengths)
        with muted():  # Computing the validation loss has already reported the over-long pairs.
            sampler = BatchSampler(
                dataset,
                self._vocabulary.shared,
                batch_options,
                model.options,
                seed=search.seed,
                training=False,
                static_shapes=False,
            )
        batches = sampler.batches(1)
        batch_numbers = range(backend.group.rank % workers, len(batches), workers)
        generator = SequenceGenerator(
            [model],
            search,
            backend,
            batch_options.max_tokens,
            batch_options.batch_size,
            self._vocabulary,
        )
        decoded = generator.decode_batches(
            sources_of(dataset, batches.pair_indices(i)) for i in batch_numbers
        )
        return {source.number: hypotheses[0] for source, hypotheses in decoded}


def _dynamic_batch_options(options: BatchOptions) -> BatchOptions:
    """Return options for batches as `generate` makes them, with as many padded tokens."""
    padded_tokens = max(
        (rows * length for rows, length in options.buckets), default=options.max_tokens
    )
    return BatchOptions(
        max_tokens=padded_tokens,
        batch_size=options.batch_size,
        required_batch_size_multiple=options.required_batch_size_multiple,
        skip_invalid_size_inputs_valid_test=True,
    )


def _target_tokenizer(options: EvalBleuOptions, vocabulary: DirectedVocabulary) -> Tokenizer:
    settings = options.eval_bleu_detok_args
    for key in settings:
        if key not in _DETOKENIZER_SETTINGS:
            raise InputError(
                f"--eval-bleu-detok-args has no setting {key!r}.",
                f"Choose among {', '.join(_DETOKENIZER_SETTINGS)}.",
            )
    if options.eval_bleu_detok != "moses":
        if settings:
            raise InputError("--eval-bleu-detok-args needs --eval-bleu-detok moses.")
        return vocabulary.target_tokenizer
    # The other settings affect only tokenizing, and not detokenizing.
    language = str(settings.get("target_lang", vocabulary.target_lang))
    tokenizer = Tokenizer.from_options(
        TokenizerOptions(tokenizer="moses"), language, vocabulary.target_tokenizer
    )
    tokenizer.decode([])  # A missing package should stop the run now, not after an epoch.
    return tokenizer
