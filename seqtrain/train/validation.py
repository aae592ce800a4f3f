"""The loss on held-out pairs. Workers share the batches, and each pair counts once."""

import math
import time
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seqtrain.backends.base import Backend, is_out_of_memory
from seqtrain.config.data import BatchOptions
from seqtrain.config.model import PositionLimits
from seqtrain.config.optim import CriterionOptions
from seqtrain.config.train import ValidSubsetOptions
from seqtrain.data.batch import Batch, split_rows
from seqtrain.data.dataset import Dataset
from seqtrain.data.directory import DataDirectory
from seqtrain.data.loader import load_steps
from seqtrain.data.sampler import BatchSampler, EpochBatches
from seqtrain.decode.eval_bleu import BleuValidator
from seqtrain.errors import InputError
from seqtrain.metrics.entries import ValidEntry
from seqtrain.model.transformer import Transformer
from seqtrain.optim.weights import LOSS, NLL, SENTENCES, TOKENS, TOTALS
from seqtrain.train.meters import bits
from seqtrain.train.run import Moment, Run
from seqtrain.train.stepper import totals_of


@dataclass(frozen=True)
class Subset:
    pairs: Dataset
    plan: EpochBatches

    @classmethod
    def batched(
        cls,
        pairs: Dataset,
        sizes: BatchOptions,
        limits: PositionLimits,
        backend: Backend,
        seed: int,
    ) -> "Subset":
        if pairs.target is None:
            raise InputError(f"{pairs.name} has no target side, so it has no loss.")
        sampler = BatchSampler(
            pairs, sizes, limits, seed=seed, training=False, static_shapes=backend.traces
        )
        plan = sampler.plan(1)
        if not len(plan):
            raise InputError(
                f"{pairs.name} has no pair to validate on.",
                "Choose another --valid-subset, or train with --disable-validation.",
            )
        return cls(pairs, plan)


def validation_pairs(
    data: DataDirectory, subsets: ValidSubsetOptions, limits: PositionLimits
) -> list[Dataset]:
    return data.validation_subsets(
        subsets.valid_subset,
        limits.max_source_positions,
        combine=subsets.combine_valid_subsets,
        ignore_unused=subsets.ignore_unused_valid_subsets,
    )


@torch.no_grad()
def measure(
    model: Transformer,
    backend: Backend,
    subset: Subset,
    loss: CriterionOptions,
    epoch: int,
    update: int,
) -> ValidEntry:
    started = time.monotonic()
    totals = torch.zeros(TOTALS).to(backend.device)
    dealt = load_steps(
        subset.plan,
        start=0,
        world_size=backend.world_size,
        ranks=backend.ranks,
        update_freq=1,
        ahead=2,
    )
    with closing(dealt):
        for batches in (batches for step in dealt for batches in step.batches):
            totals.add_(_totals(model, backend, batches, loss.smoothing))
            backend.launch()
    shares = backend.group.gather(totals.cpu().tolist())
    # A program that drives many devices has summed over all of them already.
    sums = shares[0] if len(backend.ranks) > 1 else [sum(x) for x in zip(*shares, strict=True)]
    return ValidEntry(
        subset=subset.pairs.name,
        epoch=epoch,
        num_updates=update,
        loss=bits(sums[LOSS], sums[SENTENCES if loss.sentence_avg else TOKENS]),
        nll_loss=bits(sums[NLL], sums[TOKENS]),
        ntokens=round(sums[TOKENS]),
        nsentences=round(sums[SENTENCES]),
        batches=len(subset.plan),
        seconds=time.monotonic() - started,
    )


def _totals(model: Transformer, backend: Backend, batches: list[Batch], smoothing: float) -> Tensor:
    """A batch that exhausts memory goes through in halves."""
    try:
        batch = backend.transfer(batches)
        return totals_of(batch, model(batch, backend.ops, smoothing))
    except Exception as error:
        if not is_out_of_memory(error) or backend.traces or batches[0].shape.rows == 1:
            raise
    first, second = (_totals(model, backend, [half], smoothing) for half in split_rows(batches[0]))
    return first + second


class Validation:
    """The hook that validates, and keeps track of the best result."""

    def __init__(self, run: Run, data: DataDirectory) -> None:
        settings = run.settings
        self._run = run
        self._sizes = settings.applied_to(settings)
        self._bleu = BleuValidator(settings, run.vocabulary) if settings.eval_bleu else None
        self._subsets = []
        if not settings.disable_validation:
            self._subsets = [
                Subset.batched(pairs, self._sizes, settings, run.backend, settings.seed)
                for pairs in validation_pairs(data, settings, settings)
            ]

    def __call__(self, moment: Moment) -> None:
        if not moment.validates:
            return
        run, weights = self._run, self._run.weights
        with weights.whole_model() as model, weights.precision.forward_context(weights.device):
            for subset in self._subsets:
                update = run.progress.num_updates
                entry = measure(model, run.backend, subset, run.settings, moment.epoch, update)
                if self._bleu:
                    bleu = self._bleu.score(model, run.backend, subset.pairs, self._sizes)
                    entry = replace(entry, bleu=bleu)
                if subset is self._subsets[0]:
                    entry = self._rank(entry, moment)
                run.reporter.report(entry)
        run.reporter.flush()

    def _rank(self, entry: ValidEntry, moment: Moment) -> ValidEntry:
        settings, progress = self._run.settings, self._run.progress
        name = settings.best_checkpoint_metric
        metric = moment.metric = _rounded_metric(entry, name)
        sign = 1 if settings.maximize_best_checkpoint_metric else -1
        gain = sign * (metric - (-sign * math.inf if progress.best is None else progress.best))
        moment.is_best = gain >= 0  # never for a NaN
        progress.validations_without_gain = 0 if gain > 0 else progress.validations_without_gain + 1
        if moment.is_best:
            progress.best = metric
        if moment.ends_epoch:
            self._run.schedule.observe(metric, progress.num_updates)
        return replace(entry, best={} if progress.best is None else {name: progress.best})


def _rounded_metric(entry: ValidEntry, name: str) -> float:
    """To the digits of the log, which is what fairseq ranks by."""
    if name == "ppl":
        return round(2 ** min(entry.nll_loss, 1000), 2)
    return round(float(getattr(entry, name)), 2 if name == "bleu" else 3)
