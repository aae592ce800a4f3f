"""Checkpoints of a real, very small model, made without training."""

import torch

from seqtrain.config.model import ModelOptions
from seqtrain.model.checkpoint import Checkpoint, OptimizerState, Progress
from seqtrain.model.state import checkpoint_state
from seqtrain.model.transformer import Transformer
from seqtrain.text.dictionary import Dictionary
from seqtrain.text.vocabulary import Vocabulary

SIZES = {"embed_dim": 4, "ffn_embed_dim": 6, "attention_heads": 2, "layers": 1}


def tiny_checkpoint(updates=1, words="a b c", settings=(), **model_options):
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in SIZES.items()}
    options = ModelOptions(**{**sizes, **model_options})
    dictionary = Dictionary.from_text("".join(f"{word} 1\n" for word in words.split()))
    vocabulary = Vocabulary(("src", "tgt"), dictionary, dictionary)
    model = Transformer(options, vocabulary, seed=updates)
    moments = {
        name: {"exp_avg": weight.detach() * 0.1, "exp_avg_sq": weight.detach() ** 2}
        for name, weight in model.named_parameters()
    }
    return Checkpoint(
        model=checkpoint_state(model),
        settings={**options.to_dict(), **dict(settings)},
        vocabulary=vocabulary,
        progress=Progress(num_updates=updates, steps=updates, data_fingerprint="data"),
        optimizer=OptimizerState("adam", updates, moments),
        parts={"gates": {"worst": float("inf")}},
        run_id="run",
    )


def assert_same_tensors(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_same(found, expected):
    assert_same_tensors(found.model, expected.model)
    assert_same_tensors(found.optimizer.tensors, expected.optimizer.tensors)
    for part in ("settings", "progress", "parts", "run_id"):
        assert getattr(found, part) == getattr(expected, part)
    assert found.vocabulary.to_state() == expected.vocabulary.to_state()
