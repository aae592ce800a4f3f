"""LayerDrop, and pruning with --encoder-layers-to-keep and --decoder-layers-to-keep."""

from itertools import compress, product

import pytest
import torch

from seqtrain.data.batch import source_side
from seqtrain.ops.dropout import keeps_layers, step_key
from tests.support.commands import curve, seqtrain
from tests.support.decoding import PRE_NORM, lively_model, word_vocabulary
from tests.train.jobs import assert_same_weights, checkpoint, train, weights

LAYERS = "--encoder-layers 3 --decoder-layers 2"
LAYERDROP = f"{LAYERS} --encoder-layerdrop 0.4 --decoder-layerdrop 0.3"


@pytest.mark.parametrize("options", [{}, PRE_NORM])
def test_each_sentence_goes_through_some_of_the_layers(options):
    model = lively_model(word_vocabulary(), dropout=0.0, encoder_layerdrop=0.25, **options)
    encoder, count = model.encoder, 2000
    source = source_side([[5, 6, 2]] * count, pad=1)
    found, whole, layers = encoder(source, step_key(1, 0)), encoder(source), list(encoder.layers)
    assert torch.allclose(whole, whole[:1], atol=1e-5)  # without a key, none is skipped
    shares = []
    for kept in product([False, True], repeat=2):
        encoder.layers = torch.nn.ModuleList(compress(layers, kept))
        expected = encoder(source.map(lambda tensor: tensor[:1]))
        shares.append(int(((found - expected).abs().amax((1, 2)) < 1e-4).sum()))
    assert sum(shares) == count
    assert [n / count for n in shares] == pytest.approx([1 / 16, 3 / 16, 3 / 16, 9 / 16], abs=0.03)


def test_each_step_draws_anew():
    side = source_side([[2]] * 2000, pad=1)
    one, other = (keeps_layers(side, step_key(1, step), range(2), 0.5) for step in (0, 1))
    assert (one == other).float().mean() == pytest.approx(0.5, abs=0.03)


def test_layerdrop_is_the_same_in_pieces_recomputed_and_resumed(data, tmp_path):
    job = f"{LAYERDROP} --max-update 3 --disable-validation"
    train(data, tmp_path / "whole", job)
    train(data, tmp_path / "none", f"{job} --encoder-layerdrop 0 --max-update 1")
    assert curve(tmp_path / "none")[0] != curve(tmp_path / "whole")[0]
    train(data, tmp_path / "resumed", f"{job} --stop-at-update 2")
    train(data, tmp_path / "resumed", job)
    assert_same_weights(tmp_path / "resumed", tmp_path / "whole")
    # Each of these updates is a whole epoch, in other batches.
    epochs = f"{job} --max-update 2 --required-batch-size-multiple 1"
    train(data, tmp_path / "one", f"{epochs} --batch-size 200")
    train(data, tmp_path / "five", f"{epochs} --update-freq 5 --checkpoint-activations")
    for key in ("loss", "gnorm"):
        assert curve(tmp_path / "five", key) == pytest.approx(
            curve(tmp_path / "one", key), rel=1e-4
        )


def test_fine_tuning_keeps_the_named_layers_and_resumes(data, tmp_path):
    train(data, tmp_path / "base", f"{LAYERDROP} --max-update 1")
    path = tmp_path / "base/checkpoint_last.pt"
    start = f"{LAYERS} --lr 0 --finetune-from-model {path}"
    for updates in (1, 2):
        kept = "--encoder-layers-to-keep 2,0 --decoder-layers-to-keep 1"
        train(data, tmp_path / "pruned", f"{start} {kept} --max-update {updates}")
    before, after = weights(tmp_path / "base"), weights(tmp_path / "pruned")
    for side, new, old in (("encoder", 0, 0), ("encoder", 1, 2), ("decoder", 0, 1)):
        name = f"{side}.layers.{{}}.fc1.weight"
        assert torch.equal(after[name.format(new)], before[name.format(old)])
    stored = checkpoint(tmp_path / "pruned")
    assert (stored["settings"]["encoder_layers"], stored["progress"]["num_updates"]) == (2, 2)

    def loss(*flags):
        return seqtrain("validate", data, *flags).out.split("| loss ")[1].split()[0]

    overrides = "{'encoder_layers_to_keep': '0,2', 'decoder_layers_to_keep': [1]}"
    by_override = loss("--path", path, "--model-overrides", overrides)
    assert (
        by_override
        == loss("--path", tmp_path / "pruned/checkpoint_last.pt")
        != loss("--path", path)
    )
    for layers, message in (("0,3", "names layer 3, but the encoder has 3"), ("1,1", "twice")):
        flags = f"{start} --encoder-layers-to-keep {layers}"
        assert message in train(data, tmp_path / "refused", flags, status=2).err
