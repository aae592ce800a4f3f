"""Work for replicas that goes wrong. A child process imports it by name."""

import os
import signal
import threading

import torch

from seqtrain.train.job import train


def train_into_trouble(settings, backend):
    """Rank 1 is stuck as in a collective, and rank 2 asks for more than any machine has."""

    def stuck(batches):
        threading.Event().wait()

    def greedy(batches):
        huge = torch.zeros(1, 1).to(backend.device).expand(2**24, 2**24) + 1
        backend.mark_step()
        huge.cpu()

    backend.transfer = (backend.transfer, stuck, greedy)[backend.group.rank]
    train(settings, backend)


def die(backend):
    backend.group.gather(None)
    if backend.group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    threading.Event().wait()
