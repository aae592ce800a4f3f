"""Checkpoints that hold what a job's plan stores, and no weights, so that nothing is trained."""

import shlex

from seqtrain.checkpoint.files import write_checkpoint
from seqtrain.model.checkpoint import Checkpoint, Progress
from tests.support.plans import plan_of

LAST = "run/checkpoint_last.pt"


def plan(command):
    return plan_of("--save-dir", "run", *shlex.split(command))


def save(command, url=LAST, workers=1):
    job = plan(command).for_workers(workers)
    progress = Progress(data_fingerprint=job.data.fingerprint, world_size=workers)
    parts = {**job.stored_parts, "validation": {"fingerprint": job.data.validation_fingerprint}}
    stored = Checkpoint(
        {}, job.settings.to_dict(), job.vocabulary, progress, parts=parts, run_id="1"
    )
    write_checkpoint(stored, url)
    return job
