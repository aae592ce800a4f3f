"""The two options that Marian's models need, in a model that is trained from scratch."""

import torch

from seqtrain.checkpoint.restore import load_model
from tests.support.commands import TINY, seqtrain


def test_the_bias_is_trained_and_the_sinusoids_start_at_zero(data, tmp_path):
    marian = ["--output-bias", "--sinusoid-layout", "marian"]
    job = ["--cpu", "--batch-size", 16, "--max-update", 5, "--save-dir", tmp_path]
    seqtrain("train", data, *TINY, *marian, *job)
    model = load_model(tmp_path / "checkpoint_last.pt").model
    target = model.vocabulary.target
    assert model.output_bias[target.eos] > 0 > model.output_bias[target.bos]
    assert model.decoder.embed_positions(torch.tensor([0]))[0].tolist() == [0] * 16 + [1] * 16
