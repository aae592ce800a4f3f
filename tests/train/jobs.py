"""Tiny training jobs."""

import shlex

import torch

from tests.support.commands import TINY, seqtrain

# The shared data has 200 pairs, so an epoch has 5 updates.
BATCHES = ["--batch-size", "40"]


def train(data, save_dir, flags, status=0):
    words = [
        *([data] if data else []),
        *TINY,
        *BATCHES,
        "--save-dir",
        save_dir,
        *shlex.split(flags),
    ]
    return seqtrain("train", *words, status=status)


def checkpoint(save_dir):
    return torch.load(save_dir / "checkpoint_last.pt", weights_only=True)


def weights(save_dir):
    return checkpoint(save_dir)["model"]


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
