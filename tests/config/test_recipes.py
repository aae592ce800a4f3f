import pytest

from seqtrain.config.recipes import RECIPES
from seqtrain.config.sources import Sources
from seqtrain.model.transformer import Transformer
from tests.model.pairs import VOCABULARY
from tests.support.commands import TINY_MODEL, curve, record, seqtrain


@pytest.mark.parametrize("recipe", ["small-fast", "small-best", "base", "big"])
def test_each_recipe_teaches_a_tiny_model_and_ends_at_a_rate_of_zero(data, tmp_path, recipe):
    shrunk = ("--max-tokens", 256, "--max-update", 20, "--warmup-updates", 2)
    job = ("--cpu", "--recipe", recipe, *TINY_MODEL, *shrunk, "--save-dir", tmp_path)
    log = seqtrain("train", data, *job).out
    assert f"an update takes {2 if recipe == 'big' else 1} batch(es)" in log
    validations = [entry["loss"] for entry in record(tmp_path, "valid")]
    assert validations[-1] < validations[0]
    assert curve(tmp_path, "lr")[-1] == 0


@pytest.mark.parametrize(
    ("recipe", "width", "ffn", "layers"),
    [
        ("small-fast", 128, 256, 3),
        ("small-best", 128, 256, 4),
        ("base", 512, 2048, 6),
        ("big", 1024, 4096, 6),
    ],
)
def test_each_recipe_builds_its_own_model(recipe, width, ffn, layers):
    options = Sources({"data": "data"}, recipe, RECIPES[recipe]).checked()
    model = Transformer(options, VOCABULARY, None)  # Without a seed, no memory is touched.
    attention, feed_forward = 4 * width * (width + 1), 2 * width * ffn + ffn + width
    norm, shared_embedding = 2 * width, len(VOCABULARY.source) * width
    size = layers * (3 * attention + 2 * feed_forward + 5 * norm) + 2 * norm + shared_embedding
    assert sum(parameter.numel() for parameter in model.parameters()) == size


def small_fast(data, folder, *flags, status=0):
    job = ("--cpu", "--recipe", "small-fast", *TINY_MODEL, "--max-epoch", 3, "--save-dir", folder)
    return seqtrain("train", data, *job, *flags, status=status)


def test_a_recipe_keeps_the_epochs_that_are_asked_for(data, tmp_path):
    small_fast(data, tmp_path, "--keep-last-epochs", 2)
    kept = {path.name for path in tmp_path.glob("checkpoint[0-9]*")}
    assert kept == {"checkpoint2.pt", "checkpoint3.pt"}


def test_a_recipe_that_diverges_names_the_flags_that_help(data, tmp_path):
    failed = small_fast(data, tmp_path, "--lr", 1e30, status=4)
    assert "a lower --lr and --muon-lr" in failed.err
