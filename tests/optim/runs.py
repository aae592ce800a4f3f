"""Short runs of the real `train`, and what they leave behind."""

import random

from seqtrain.checkpoint.files import load_checkpoint
from tests.optim.rig import assert_identical
from tests.support.commands import ADAM, TINY_MODEL, curve, seqtrain

NGRAMS = ["--encoder-char-ngrams", 2, 3, "--char-ngram-buckets", 64]


def train(data, save_dir, *flags, updates=4, optimizer=ADAM, device=("--cpu",), status=0):
    batches = ("--max-tokens", 64) if "--pack" in flags else ("--batch-size", 8)
    return seqtrain(
        *("train", data, "--save-dir", save_dir, *device, *TINY_MODEL, *optimizer),
        *(*batches, "--max-update", updates, "--no-epoch-checkpoints", *flags),
        status=status,
    )


def last(save_dir):
    return load_checkpoint(save_dir / "checkpoint_last.pt")


def assert_same_run(ours, expected):
    """Bit for bit: curve, weights, optimiser and loss scale."""
    for key in ("num_updates", "loss", "gnorm", "lr"):
        assert curve(ours, key) == curve(expected, key), key
    ours, expected = last(ours), last(expected)
    assert_identical(ours.model, expected.model)
    assert_identical(ours.optimizer.tensors, expected.optimizer.tensors)
    assert ours.optimizer.steps == expected.optimizer.steps
    assert ours.parts.get("loss_scale") == expected.parts.get("loss_scale")


def write_vectors(path, words, width=32):
    """A GloVe file. Returns its vectors."""
    rng = random.Random(0)
    vectors = {word: [round(rng.gauss(0, 0.2), 4) for _ in range(width)] for word in words}
    path.write_text("".join(f"{w} {' '.join(map(str, v))}\n" for w, v in vectors.items()))
    return vectors


def all_features(vector_file):
    """Flags for all but the precision."""
    write_vectors(vector_file, [f"w{n}" for n in range(8)])
    return [
        *("--encoder-embed-path", vector_file, "--decoder-embed-path", vector_file),
        *("--sparse-embed-grad", *NGRAMS, "--update-freq", 2),
        *("--clip-tensor-norm", 0.02, "--clip-tensor-relative", "--clip-norm", 0.25),
    ]
