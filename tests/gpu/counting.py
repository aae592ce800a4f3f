"""Trains on each worker, and prints how many of its passes were not replayed."""

import sys
from functools import partial
from unittest import mock

import torch

from seqtrain.cli.train import run_worker
from seqtrain.launch.start import run_native
from seqtrain.train.trainer import Trainer
from tests.support.plans import plan_of


def count_passes(plan, backend):
    eager, forward_backward = [], Trainer.forward_backward

    def counted(trainer, batch, *others, **options):
        if not torch.cuda.is_current_stream_capturing():
            eager.append(batch)
        forward_backward(trainer, batch, *others, **options)

    with mock.patch.object(Trainer, "forward_backward", counted):
        run_worker(plan, backend)
    with_sentences = sum(bool(batch.target.segments.any()) for batch in eager)
    print(f"eager passes: {len(eager)}, with sentences: {with_sentences}", flush=True)


if __name__ == "__main__":
    from tests.gpu import counting  # The workers import the function by its module's name.

    plan = plan_of(*sys.argv[1:])
    run_native(partial(counting.count_passes, plan), plan.config.distributed)
