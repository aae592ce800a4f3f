"""From a run to its checkpoint."""

from dataclasses import asdict, replace

from seqtrain.checkpoint.contents import Checkpoint, OptimizerState
from seqtrain.checkpoint.directory import SaveDirectory
from seqtrain.checkpoint.names import SaveReason
from seqtrain.metrics.entries import SaveEntry
from seqtrain.model.state import checkpoint_state
from seqtrain.train.divergence import require_in_range
from seqtrain.train.run import Moment, Run


def snapshot(run: Run) -> Checkpoint:
    """Private CPU copies of all that a resume needs. Every worker must call this together."""
    settings, weights, updater = run.settings, run.weights, run.updater
    parts = {
        "schedule": run.schedule.state(),
        "gates": run.gates.state(),
        "meters": asdict(run.meters),
    }
    if updater.loss_scale is not None:
        parts["loss_scale"] = updater.loss_scale.state()
    values, states = weights.gather_values(), weights.gather_states(updater.states)
    average = None if updater.average is None else updater.average.gather()
    leads = run.backend.group.rank == 0
    return Checkpoint(
        model=checkpoint_state(weights.model, values) if leads else {},
        ema=checkpoint_state(weights.model, average) if leads and average else None,
        settings=settings.to_dict(),
        vocabulary=run.vocabulary,
        progress=replace(run.progress, training_seconds=run.wall()),
        optimizer=OptimizerState(
            settings.optimizer, updater.steps_taken(run.meters.skipped), states
        ),
        parts=parts,
        run_id=run.run_id,
    )


class Saving:
    """The hook that saves. Only the leader has the directory."""

    def __init__(self, run: Run, directory: SaveDirectory | None) -> None:
        self._run, self._directory = run, directory

    def __call__(self, moment: Moment) -> None:
        run, directory = self._run, self._directory
        if directory is not None:
            directory.raise_failure()
        # A best result is saved when it is found, or checkpoint_best.pt would never hold it.
        if run.settings.no_save or not (moment.saves or moment.is_best):
            return
        run.reporter.report(SaveEntry())
        run.reporter.flush()
        if directory is not None:
            directory.wait()  # so that only one copy is in memory
        checkpoint = snapshot(run)
        if directory is not None:
            require_in_range(run, checkpoint.model)
            place = moment.epoch, run.progress.num_updates, moment.ends_epoch
            reason = SaveReason(*place, moment.metric, moment.is_best, moment.is_precaution)
            directory.save(checkpoint, reason)
