"""One worker's part in a training job: it builds the Trainer, runs it, and reports the verdict."""

import logging
import math
import platform
import sys
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from importlib import metadata

from seqtrain import __version__
from seqtrain.backends.base import Backend, ProcessGroup
from seqtrain.checkpoint.directory import SaveDirectory
from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.checkpoint.restore import with_vocabulary
from seqtrain.checkpoint.start import Start, find_start
from seqtrain.config.file import config_text
from seqtrain.config.plugins import load_user_dir
from seqtrain.config.train import TrainConfig
from seqtrain.data.task import Task, build_task
from seqtrain.errors import GateError, InputError, SeqtrainError, explaining_system_errors
from seqtrain.finetune.lora import without_adapters
from seqtrain.finetune.prune import pruned
from seqtrain.io import files
from seqtrain.metrics import metrics_file
from seqtrain.metrics.entries import Reporter, ResultEntry, RunEntry
from seqtrain.metrics.gates import require
from seqtrain.metrics.log import logging_to, muted
from seqtrain.metrics.reporters import Reporters, open_reporters, open_verdict_reporters
from seqtrain.model.checkpoint import Checkpoint
from seqtrain.train import changes
from seqtrain.train.callbacks import Callback, Profiler, RuntimeMetrics
from seqtrain.train.checkpointing import restore
from seqtrain.train.initial_model import initial_model, model_vocabulary, vocabulary_before_adapting
from seqtrain.train.memory import explaining_memory_errors
from seqtrain.train.state import TrainState
from seqtrain.train.trainer import Trainer

logger = logging.getLogger(__name__)

_REPORTED_PACKAGES = ("torch", "torch_xla", "numpy", "sentencepiece")


def train(cfg: TrainConfig, backend: Backend, callbacks: Sequence[Callback] = ()) -> None:
    rank = backend.group.rank
    with explaining_system_errors(), ExitStack() as stack:
        stack.enter_context(logging_to(sys.stdout, None if rank else cfg.log.log_file))
        if rank:
            stack.enter_context(muted())
        if cfg.for_workers is not None:
            cfg = cfg.for_workers(backend.world_size)
        stack.enter_context(explaining_memory_errors(cfg.batch, rank))
        load_user_dir(cfg.job.user_dir)
        task, directory = build_task(cfg), None
        if rank == 0:
            directory = SaveDirectory(cfg.checkpoint, holds_record=not cfg.log.metrics_file)
            stack.enter_context(directory)
        callbacks = [*_built_in_callbacks(cfg, rank), *callbacks]
        trainer, start = build_trainer(cfg, backend, task, directory, callbacks)

        # Bad input has been refused by now, so files may change.
        if directory is not None:
            resumes = start is not None and start.resumes
            if start is not None and resumes:
                directory.finish_first_save(start.url, trainer.state)
            outputs = _open_outputs(trainer, resumes=resumes)
            trainer.reporter = Reporters(stack.enter_context(closing(outputs)), trainer.gates)
        try:
            with explaining_system_errors(), explaining_memory_errors(cfg.batch, rank):
                trainer.reporter.report(_run_entry(trainer))
                trainer.fit()
            require(trainer.gates.verdicts())
        except SeqtrainError as error:
            with suppress(
                SeqtrainError, OSError
            ):  # a full disk must not hide what went wrong first
                _report_result(trainer, error)
            raise
        _report_result(trainer, None)


def build_trainer(
    cfg: TrainConfig,
    backend: Backend,
    task: Task,
    directory: SaveDirectory | None = None,
    callbacks: Sequence[Callback] = (),
) -> tuple[Trainer, Start | None]:
    """Afresh, or from the checkpoint that the result names."""
    state = TrainState(world_size=backend.world_size, data_fingerprint=task.fingerprint())
    if not cfg.validation.disable_validation:
        state.validation_fingerprint = task.validation_sets()[0].fingerprint()
    backend.configure(cfg)
    start, state.run_id = _agree_on_start(cfg, backend.group, state.data_fingerprint)
    checkpoint = None
    if start is not None:
        checkpoint = load_checkpoint(start.url)
        if checkpoint.vocabulary is None:
            own = vocabulary_before_adapting(cfg.data, task.vocabulary)
            checkpoint = with_vocabulary(checkpoint, own, start.url, cfg.data)
        if start.reset_optimizer:
            checkpoint = without_adapters(checkpoint)
        else:
            changes.require_same_adapters(cfg.lora, checkpoint, start.url)
        checkpoint = pruned(checkpoint, cfg.parameters, start.url)
        if start.resumes and checkpoint.run_id:
            state.run_id = checkpoint.run_id
        changes.require_same_languages(checkpoint, start, state, task.vocabulary)
    _require_same_inputs(backend.group, state.data_fingerprint, checkpoint)

    task.use_vocabulary(model_vocabulary(cfg, task, checkpoint, start))
    model = initial_model(cfg, task, checkpoint, start.url if start else "")
    trainer = Trainer(cfg, backend, task, model, state, directory, callbacks)
    if checkpoint is not None and start is not None:
        changes.check_architecture(trainer, checkpoint, start)
        restore(trainer, checkpoint, start)
        if trainer.triggers.reason_finished_before():
            changes.require_same_finished_job(trainer, checkpoint, start.url)
        elif not start.reset_optimizer:
            had_finished = changes.warn_of_a_jump_in_the_rate(trainer, checkpoint)
            if had_finished and start.resumes and directory is not None:
                directory.keep_finished(start.url, state.num_updates)
    logger.info(
        f"training on {backend.world_size} {backend.name} device(s) in {trainer.precision}; an "
        f"update takes {backend.world_size * cfg.optim.batches_per_update(state.epoch)} batch(es)"
    )
    # fairseq may save with the whole epoch consumed.
    if state.position >= trainer.loader.batches_in(state.epoch):
        state.start_next_epoch()
    _warn_of_an_end_in_warmup(trainer)
    return trainer, start


def _warn_of_an_end_in_warmup(trainer: Trainer) -> None:
    """Later epochs are taken to have as many batches as this one."""
    optim, state = trainer.cfg.optim, trainer.state
    ends = [optim.max_update] if optim.max_update else []
    if optim.max_epoch:
        batches, updates = trainer.loader.batches_in(state.epoch), state.num_updates
        # No epoch is without an update, so the warm-up's length bounds those to look at.
        for epoch in range(state.epoch, optim.max_epoch + 1)[: optim.warmup + 1]:
            left = batches - (state.position if epoch == state.epoch else 0)
            updates += math.ceil(left / (state.world_size * optim.batches_per_update(epoch)))
        ends.append(updates)
    if ends and state.num_updates < min(ends) <= optim.warmup:
        logger.warning(
            f"this run ends after {min(ends):,} updates, within its warm-up of {optim.warmup:,}, "
            "so it never trains at the full rate. Shorten the warm-up, train for longer, or make "
            "the batch of all workers together smaller"
        )


def _built_in_callbacks(cfg: TrainConfig, rank: int) -> list[Callback]:
    callbacks: list[Callback] = []
    if cfg.speed.profile and rank == 0:
        callbacks.append(Profiler())
    if cfg.log.metrics_debug:
        callbacks.append(RuntimeMetrics())
    return callbacks


def _agree_on_start(
    cfg: TrainConfig, group: ProcessGroup, fingerprint: str
) -> tuple[Start | None, str]:
    """Rank 0 looks, so that all begin at one checkpoint. Also returns a fresh run id."""
    proposal = None
    if group.rank == 0:
        found = find_start(cfg.checkpoint, cfg.flat, fingerprint)
        proposal = [found and asdict(found), uuid.uuid4().hex]
    start, run_id = group.gather(proposal)[0]
    return start and Start(**start), run_id


def _require_same_inputs(
    group: ProcessGroup, fingerprint: str, checkpoint: Checkpoint | None
) -> None:
    identity = checkpoint and [checkpoint.run_id, checkpoint.progress.steps]
    views = group.gather({"training data": fingerprint, "checkpoint": identity})
    for rank, view in enumerate(views):
        for what, value in view.items():
            if value != views[0][what]:
                raise InputError(
                    f"the worker of rank {rank} has another {what} than that of rank 0.",
                    "Give all hosts the same files, on a shared disk or in a bucket.",
                )


def _open_outputs(trainer: Trainer, *, resumes: bool) -> Reporter:
    cfg, state = trainer.cfg, trainer.state
    save_dir, saves = cfg.checkpoint.save_dir, not cfg.checkpoint.no_save
    metrics_path = cfg.log.metrics_file or files.join(save_dir, metrics_file.FILE_NAME)
    trains = trainer.triggers.reason_finished_before() is None
    if not (trains or _lacks_its_result(metrics_path, trainer)):
        return open_verdict_reporters(cfg.log)
    with ExitStack() as on_failure:
        outputs = open_reporters(
            cfg.log,
            metrics_path=metrics_path,
            resumed_at=state.num_updates if resumes else None,
            run_id=state.run_id,
            held_directory=save_dir if saves or not cfg.log.metrics_file else None,
        )
        on_failure.callback(outputs.close)
        if saves and trains:
            text = config_text(cfg.explicit)
            files.write_bytes(files.join(save_dir, "config.toml"), text.encode(errors="replace"))
        on_failure.pop_all()
    return outputs


def _lacks_its_result(metrics_path: str, trainer: Trainer) -> bool:
    """Whether a finished job's record is a new file, or was cut off after the last save."""
    if (last := metrics_file.last_start(metrics_path)) is None:
        return True
    if changes.is_past_its_end(trainer.cfg.optim, trainer.state):
        return False
    return last.run_id == trainer.state.run_id and last.status not in (0, GateError.exit_status)


def _run_entry(trainer: Trainer) -> RunEntry:
    loaded = {name: sys.modules[name] for name in _REPORTED_PACKAGES if name in sys.modules}
    versions = {name: str(getattr(module, "__version__", "")) for name, module in loaded.items()}
    versions["sacrebleu"] = metadata.version("sacrebleu")  # only --eval-bleu loads it
    return RunEntry(
        settings=trainer.cfg.flat,
        versions={"seqtrain": __version__, "python": platform.python_version(), **versions},
        backend=trainer.backend.name,
        world_size=trainer.backend.world_size,
        data_fingerprint=trainer.state.data_fingerprint,
        num_updates=trainer.state.num_updates,
        precision=trainer.precision.name,
        portable_randomness=trainer.has_portable_randomness,
        fast_forms=trainer.backend.ops.fused_kernels.outcomes or None,
        run_id=trainer.state.run_id,
    )


def _report_result(trainer: Trainer, error: SeqtrainError | None) -> None:
    was_judged = error is None or isinstance(error, GateError)
    entry = ResultEntry(
        status=0 if error is None else error.exit_status,
        num_updates=trainer.state.num_updates,
        verdicts=trainer.gates.verdicts() if was_judged else [],
        error=None if error is None else str(error),
    )
    trainer.reporter.report(entry)
    trainer.reporter.flush()
