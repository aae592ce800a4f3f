import pytest

from tests.support.commands import TINY_MODEL, curve, record, seqtrain, seqtrain_process


@pytest.mark.parametrize("recipe", ["small-fast", "small-best", "base", "big"])
def test_each_recipe_teaches_a_tiny_model_and_ends_at_a_rate_of_zero(data, tmp_path, recipe):
    shrunk = ("--max-tokens", 256, "--max-update", 20, "--warmup-updates", 2)
    seqtrain(
        "train", data, "--cpu", "--recipe", recipe, *TINY_MODEL, *shrunk, "--save-dir", tmp_path
    )
    validations = [entry["loss"] for entry in record(tmp_path, "valid")]
    assert validations[-1] < validations[0]
    assert curve(tmp_path, "lr")[-1] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "width", "ffn", "layers", "batches"),
    [
        ("small-fast", 128, 256, 3, 1),
        ("small-best", 128, 256, 4, 1),
        ("base", 512, 2048, 6, 1),
        ("big", 1024, 4096, 6, 2),
    ],
)
def test_each_recipe_builds_and_trains_its_own_model(
    data, tmp_path, recipe, width, ffn, layers, batches
):
    short = ("--max-tokens", 32, "--max-update", 1, "--disable-validation", "--no-save")
    # In a process of its own, which gives big's gigabytes back.
    job = ("train", data, "--cpu", "--recipe", recipe, *short, "--save-dir", tmp_path)
    log = seqtrain_process(*job).out
    attention, feed_forward, norm = (
        4 * width * (width + 1),
        2 * width * ffn + ffn + width,
        2 * width,
    )
    symbols = 16  # twelve words and four special ones, in one shared embedding
    size = layers * (3 * attention + 2 * feed_forward + 5 * norm) + 2 * norm + symbols * width
    assert f": {size:,} parameters, {size:,} trained" in log
    assert f"an update takes {batches} batch(es)" in log
    (update,) = record(tmp_path, "train")
    assert update["gnorm"] > 0 and update["ntokens"] > 0


def small_fast(data, folder, *flags, status=0):
    job = ("--cpu", "--recipe", "small-fast", *TINY_MODEL, "--max-epoch", 3, "--save-dir", folder)
    return seqtrain("train", data, *job, *flags, status=status)


def test_a_recipe_keeps_the_epochs_that_are_asked_for(data, tmp_path):
    small_fast(data, tmp_path, "--keep-last-epochs", 2)
    kept = {path.name for path in tmp_path.glob("checkpoint[0-9]*")}
    assert kept == {"checkpoint2.pt", "checkpoint3.pt"}


def test_a_recipe_that_diverges_names_the_flags_that_help(data, tmp_path):
    failed = small_fast(data, tmp_path, "--lr", 1e30, status=4)
    assert "--recipe small-fast with a lower --lr and --muon-lr" in failed.err
