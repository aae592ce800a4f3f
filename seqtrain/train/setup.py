"""Builds a worker's run: data, model and optimiser, afresh or from a checkpoint."""

import logging
import time
import uuid
from dataclasses import asdict, replace

from seqtrain.backends.base import Backend
from seqtrain.checkpoint.contents import Checkpoint, Progress
from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.checkpoint.restore import with_vocabulary
from seqtrain.checkpoint.start import Start, find_start
from seqtrain.config.train import TrainSettings
from seqtrain.data.directory import DataDirectory
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import InputError
from seqtrain.metrics.gates import Gates
from seqtrain.optim.precision import Precision
from seqtrain.optim.schedules import Schedule
from seqtrain.optim.updater import Updater
from seqtrain.train.finetuning import with_inherited_tokenizers
from seqtrain.train.parameters import initial_model
from seqtrain.train.resuming import restore
from seqtrain.train.run import Run

logger = logging.getLogger(__name__)


def set_up(
    settings: TrainSettings, backend: Backend, data: DataDirectory
) -> tuple[Run, DataDirectory, Start | None]:
    """The run, its data in the model's vocabulary, and where it starts from."""
    started = time.monotonic()
    if settings.checkpoint_activations:  # a layer must drop the same when it is recomputed
        backend.ops.portable_attention_dropout = True
    backend.speed_up(settings)
    gates = Gates(settings)
    fingerprint = data.fingerprint(settings.train_subset)
    start, run_id = _agree_on_start(settings, backend, fingerprint)
    checkpoint = None
    if start is not None:
        checkpoint = with_vocabulary(load_checkpoint(start.url), data.vocabulary, start.url)
        run_id = checkpoint.run_id if start.resumes and checkpoint.run_id else run_id
    _require_same_inputs(backend, fingerprint, checkpoint)

    vocabulary = _vocabulary(settings, data.vocabulary, checkpoint, start)
    if checkpoint is not None and not _adopts_data_vocabulary(settings, start):
        data = data.remapped_to(vocabulary)
    model = initial_model(settings, vocabulary, checkpoint, start.url if start else "")
    precision = Precision.chosen(settings, backend.fastest_precision())
    weights = backend.hold(model, precision)
    run = Run(
        settings=settings,
        backend=backend,
        vocabulary=vocabulary,
        weights=weights,
        updater=Updater(settings, weights, backend.world_size, backend.traces),
        schedule=Schedule(settings, settings.maximize_best_checkpoint_metric),
        gates=gates,
        reporter=gates,
        run_id=run_id,
        progress=Progress(world_size=backend.world_size, data_fingerprint=fingerprint),
        started=started,
    )
    if checkpoint is not None and start is not None:
        restore(run, checkpoint, start)
    logger.info(
        "training on %d %s device(s) in %s; an update takes %d batch(es)",
        *(backend.world_size, backend.name, precision),
        backend.world_size * settings.batches_per_update(run.progress.epoch),
    )
    return run, data, start


def _agree_on_start(
    settings: TrainSettings, backend: Backend, fingerprint: str
) -> tuple[Start | None, str]:
    """The leader looks, so that all begin at one checkpoint. Also returns a fresh run id."""
    proposal = None
    if backend.group.rank == 0:
        found = find_start(settings, fingerprint)
        proposal = [found and asdict(found), uuid.uuid4().hex]
    start, run_id = backend.group.gather(proposal)[0]
    return start and Start(**start), run_id


def _require_same_inputs(backend: Backend, fingerprint: str, checkpoint: Checkpoint | None) -> None:
    state = checkpoint and [checkpoint.run_id, checkpoint.progress.steps]
    views = backend.group.gather({"training data": fingerprint, "checkpoint": state})
    for rank, view in enumerate(views):
        for what, value in view.items():
            if value != views[0][what]:
                raise InputError(
                    f"the worker of rank {rank} has another {what} than that of rank 0.",
                    "Give all hosts the same files, on a shared disk or in a bucket.",
                )


def _adopts_data_vocabulary(settings: TrainSettings, start: Start | None) -> bool:
    """Optimiser state is tied to the old rows, so only a new optimiser can take new ones."""
    return start is None or (start.reset_optimizer and not settings.keep_vocabulary)


def _vocabulary(
    settings: TrainSettings, own: Vocabulary, checkpoint: Checkpoint | None, start: Start | None
) -> Vocabulary:
    vocabulary = own
    if checkpoint is not None and (stored := checkpoint.vocabulary) is not None:
        vocabulary = with_inherited_tokenizers(own, stored)
        if not _adopts_data_vocabulary(settings, start):
            kept = with_inherited_tokenizers(stored, own)
            vocabulary = replace(kept, source_lang=own.source_lang, target_lang=own.target_lang)
    return vocabulary if settings.trainpref else vocabulary.with_tokenizer_flags(settings)
