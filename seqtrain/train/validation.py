"""The loss on held-out pairs, in training and in the `validate` command.

Workers share the batches, and each pair counts once.
"""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from seqtrain.backends.base import Backend
from seqtrain.checkpoint.restore import load_model
from seqtrain.config.data import BatchOptions
from seqtrain.config.metrics import SCORES, VALIDATION_METRICS, as_logged
from seqtrain.config.model import PositionLimits
from seqtrain.config.optim import CriterionOptions
from seqtrain.config.train import TrainConfig, ValidateSettings, metrics_by_flag, unmeasured
from seqtrain.data.batch import Batch
from seqtrain.data.dataset import Dataset
from seqtrain.data.directory import DataDirectory
from seqtrain.data.sampler import BatchSampler, load_steps
from seqtrain.data.task import Task
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import InputError
from seqtrain.launch.start import single_backend
from seqtrain.metrics.entries import Reporter, ValidEntry, logged_name
from seqtrain.metrics.reporters import open_validation_reporters
from seqtrain.model.embeddings import DTYPES
from seqtrain.model.transformer import Transformer
from seqtrain.train.criterions import Criterion, build_criterion
from seqtrain.train.memory import BatchSplitter
from seqtrain.train.metrics import SumLayout, bits, means
from seqtrain.train.state import Score, TrainState

_DEFAULT_MAX_TOKENS = 4096


class ValidationSet:
    """One subset, in batches."""

    def __init__(
        self,
        dataset: Dataset,
        vocabulary: Vocabulary,
        sizes: BatchOptions,
        limits: PositionLimits,
        seed: int,
        backend: Backend,
        criterion: Criterion,
    ) -> None:
        if dataset.target is None:
            raise InputError(f"{dataset.name} has no target side, so it has no loss.")
        self.dataset, self._backend, self._criterion = dataset, backend, criterion
        self._batches = BatchSampler(
            dataset,
            vocabulary,
            sizes,
            limits,
            seed=seed,
            training=False,
            static_shapes=backend.traces,
        ).batches(1)
        if not len(self._batches):
            raise InputError(
                f"{dataset.name} has no pair to validate on.",
                "Choose another --valid-subset, or train with --disable-validation.",
            )
        self._layout = SumLayout(criterion)
        self._parts: list[Tensor] = []
        self._splitter = BatchSplitter(backend, self._drop_parts)
        self._steps: dict[Transformer, Callable[[Batch], Tensor]] = {}

    @torch.no_grad()
    def measure(self, model: Transformer, epoch: int, num_updates: int) -> ValidEntry:
        backend, started = self._backend, time.monotonic()
        steps = load_steps(
            self._batches,
            start=0,
            world_size=backend.world_size,
            ranks=backend.ranks,
            update_freq=1,
            ahead=2,
        )
        with closing(steps):
            found = [self._sums(model, batches) for step in steps for batches in step.batches]
        total = sum((sums.cpu() for sums in found), start=torch.zeros(len(self._layout)))
        shares = backend.group.gather(total.tolist())
        if len(backend.ranks) > 1:  # a program that drives many devices has summed over all
            shares = shares[:1]
        sums = self._layout.read([sum(column) for column in zip(*shares, strict=True)])
        samples = sums.sentences if self._criterion.options.sentence_avg else sums.tokens
        return ValidEntry(
            subset=self.dataset.name,
            epoch=epoch,
            num_updates=num_updates,
            loss=bits(sums.loss, samples),
            nll_loss=bits(sums.nll, sums.tokens),
            extra=means(sums.extra, sums.tokens),
            ntokens=sums.tokens,
            nsentences=sums.sentences,
            batches=len(self._batches),
            seconds=time.monotonic() - started,
        )

    def _sums(self, model: Transformer, batches: list[Batch]) -> Tensor:
        for micro_batch in self._splitter.micro_batches([batches]):
            with self._splitter.catching_out_of_memory(micro_batch):
                batch = self._backend.transfer(micro_batch.batches)
                self._parts.append(self._step_of(model)(batch))
                self._backend.mark_step()
        total = sum(self._parts[1:], start=self._parts[0])
        self._parts.clear()
        return total

    def _step_of(self, model: Transformer) -> Callable[[Batch], Tensor]:
        if model not in self._steps:
            step = partial(self._batch_sums, model)
            # Elsewhere the batches have too many shapes, and each comes too seldom.
            self._steps[model] = self._backend.capture(step) if self._backend.traces else step
        return self._steps[model]

    def _batch_sums(self, model: Transformer, batch: Batch) -> Tensor:
        _, sums = self._criterion(model, batch, None, 1.0)
        return self._layout.stack(batch, sums)

    def _drop_parts(self) -> bool:
        self._parts.clear()
        return True


class Validator:
    """All that training measures at a validation: each subset's loss, and its scores if asked."""

    def __init__(
        self, cfg: TrainConfig, task: Task, backend: Backend, criterion: Criterion
    ) -> None:
        options = cfg.validation
        self._backend, self._sizes, self._saving = backend, cfg.valid_batch, cfg.checkpoint
        needed = metrics_by_flag(cfg.checkpoint, cfg.gates)
        own_sums = [logged_name(name) for name in criterion.sums if name not in Criterion.sums]
        for flag, metric in needed:
            if metric not in (choices := [*VALIDATION_METRICS, *own_sums]):
                raise unmeasured(flag, metric, choices)
        self._bleu = None
        if options.eval_bleu:
            from seqtrain.decode.eval_bleu import BleuValidator  # sacreBLEU takes time and memory

            self._bleu = BleuValidator(
                options, task.vocabulary, [name for _, name in needed if name in SCORES]
            )
        self._subsets = [
            ValidationSet(
                dataset,
                task.vocabulary,
                cfg.valid_batch,
                cfg.model,
                cfg.job.seed,
                backend,
                criterion,
            )
            for dataset in ([] if options.disable_validation else task.validation_sets())
        ]

    def run(self, model: Transformer, epoch: int, state: TrainState, reporter: Reporter) -> Score:
        """Report every subset. The first one's score goes into the `state`."""
        metric, score = self._saving.best_checkpoint_metric, Score()
        for subset in self._subsets:
            entry = subset.measure(model, epoch, state.num_updates)
            if self._bleu is not None:
                scores = self._bleu.score(model, self._backend, subset.dataset, self._sizes)
                entry = replace(entry, scores=scores)
            if subset is self._subsets[0]:
                maximize = self._saving.maximize_best_checkpoint_metric
                score = state.record_score(
                    as_logged(metric, entry.metrics[metric]), maximize=maximize
                )
                entry = replace(entry, best={} if state.best is None else {metric: state.best})
            reporter.report(entry)
        reporter.flush()
        return score


def validate(settings: ValidateSettings) -> None:
    """The `validate` command."""
    data = DataDirectory(settings)
    loaded = load_model(
        settings.path, vocabulary=data.vocabulary, overrides=settings.model_overrides
    )
    data = data.remapped_to(loaded.vocabulary)
    dtype = DTYPES[settings.format(on_xla=settings.wants_xla)]
    backend = single_backend(settings)
    model = loaded.model.for_inference(backend.device, dtype).bind(backend.ops)
    criterion = build_criterion(CriterionOptions.from_dict(loaded.settings))

    limits = model.options.lowered(settings.max_source_positions, settings.max_target_positions)
    sizes = settings.validation_batches(settings.group(BatchOptions))
    if not sizes.sizes_batches:
        sizes = replace(sizes, max_tokens=_DEFAULT_MAX_TOKENS)
    subsets = [
        ValidationSet(dataset, loaded.vocabulary, sizes, limits, settings.seed, backend, criterion)
        for dataset in data.validation_subsets(settings, limits.max_source_positions)
    ]
    progress = loaded.progress
    epoch = max(1, progress.epoch - (progress.position == 0))
    with closing(open_validation_reporters(settings)) as reporter:
        for subset in subsets:
            reporter.report(subset.measure(model, epoch, progress.num_updates))
        reporter.flush()
